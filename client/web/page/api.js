// Talking to `covey web`.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status; // 0: `covey web` itself did not answer
  }
}

// Unlike a cookie, this storage is private to the port.
const SESSION = "covey-session";

export async function call(path, query = {}, { method = "GET", signal, secret } = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const headers = { Authorization: `Bearer ${secret ?? localStorage.getItem(SESSION)}` };
  let response, body;
  try {
    response = await fetch(`/api/${path}?${new URLSearchParams(given)}`, { method, headers, signal });
    body = await response.json();
  } catch {
    throw new Refusal(
      0,
      "`covey web` does not answer. If it was stopped, start it again and open its new link",
    );
  }
  if (!response.ok) throw new Refusal(response.status, body.error);
  return body;
}

/** Trades a link's token for a session. If the link is spent, an earlier session may still hold. */
export async function signIn(token) {
  const answer = await call("session", {}, { method: "POST", secret: token }).catch(() => null);
  if (answer) localStorage.setItem(SESSION, answer.session);
}

/**
 * Runs `step` again and again until `signal` aborts, but not while the tab is hidden. A step may give the
 * seconds to rest. The function that this returns abandons the present step, and starts the next at once.
 */
export function repeat(signal, rest, step, onError) {
  let round;
  const restart = async () => {
    round?.abort();
    round = new AbortController();
    const current = AbortSignal.any([signal, round.signal]);
    while (!current.aborted && !document.hidden) {
      let seconds = rest;
      try {
        const began = performance.now();
        seconds = (await step((path, query) => call(path, query, { signal: current }))) ?? rest;
        // What was slow to answer is asked for less often.
        if (seconds) seconds = Math.max(seconds, Math.min(5, (4 * (performance.now() - began)) / 1000));
        onError(null);
      } catch (error) {
        if (!(error instanceof Refusal)) reportError(error);
        else if (!current.aborted) onError(error);
      }
      await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
    }
  };
  document.addEventListener("visibilitychange", restart, { signal });
  restart();
  return restart;
}

/** The latest picture of the whole cluster, which every view shares. It sends "change". */
export const cluster = Object.assign(new EventTarget(), {
  span: 300,
  picture: null,
  map: { shapes: [], nodes: [], jobs: [] },
  jobs: new Map(), // those that run, by id
  refusal: null,
  skew: 0,

  now() {
    return Date.now() / 1000 + this.skew;
  },

  start() {
    const step = async (ask) => {
      const version = this.refusal ? null : this.picture?.version;
      this.picture = await ask("cluster", { span: this.span, version });
      this.skew = this.picture.now - Date.now() / 1000;
      if (this.picture.map) {
        this.map = this.picture.map;
        this.jobs = new Map(this.map.jobs.map((job) => [job.id, job]));
      }
    };
    this.refresh = repeat(new AbortController().signal, 1, step, (refusal) => {
      this.refusal = refusal;
      this.dispatchEvent(new Event("change"));
    });
  },

  /** Calls `show` now if there is a picture, and after each change. */
  follow(signal, show) {
    this.addEventListener("change", () => this.picture && show(this.picture), { signal });
    if (this.picture) show(this.picture);
  },
});
