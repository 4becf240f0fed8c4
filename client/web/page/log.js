// The end of one task's output, as it grows.

import { repeat } from "./api.js";
import { fill, h, plain } from "./dom.js";
import { size } from "./format.js";
import { card, notice, prose, switcher } from "./parts.js";

const KEPT_CHARACTERS = 300_000;
const KEPT_PIECES = 4000;
const STREAMS = [
  ["both", "Both"],
  ["stdout", "stdout"],
  ["stderr", "stderr"],
];

export class LogView {
  constructor(signal, job) {
    Object.assign(this, { job, task: null, stream: "both" });
    const [trouble, onError] = notice();
    this.heading = h("span");
    this.note = h("p.note");
    this.text = h("pre.log", { tabindex: 0 });
    const streams = switcher(STREAMS, this.stream, (stream) => this.restart({ stream }));
    this.element = card(this.heading, streams, trouble, this.note, this.text);
    this.refresh = repeat(signal, 5, (ask) => (this.task !== null && this.read(ask)) || 1, onError);
  }

  show(task) {
    if (task !== this.task) this.restart({ task });
  }

  restart(change) {
    Object.assign(this, change);
    fill(this.heading, `Output of task ${this.task}`);
    this.clear();
    this.refresh();
  }

  clear() {
    Object.assign(this, {
      attempt: 0,
      cursor: null,
      characters: 0,
      cut: false,
      decoders: {},
      afterReturn: false,
    });
    this.text.replaceChildren();
    fill(this.note);
  }

  async read(ask) {
    const { job, task, stream, attempt, cursor } = this;
    const tail = await ask("log", { job, task, stream, attempt, cursor });
    const following = this.text.scrollHeight - this.text.scrollTop - this.text.clientHeight < 24;
    if (tail.attempt !== attempt || tail.skipped) this.clear();
    Object.assign(this, { attempt: tail.attempt, cursor: tail.cursor, cut: this.cut || tail.skipped > 0 });
    for (const [stream, encoded] of tail.pieces) this.append(stream, encoded);
    while (
      this.text.childNodes.length > 1 &&
      (this.characters > KEPT_CHARACTERS || this.text.childNodes.length > KEPT_PIECES)
    ) {
      this.characters -= this.text.firstChild.textContent.length;
      this.text.firstChild.remove();
      this.cut = true;
    }
    if (following) this.text.scrollTop = this.text.scrollHeight;
    const waiting = ["queued", "held"].includes(tail.state);
    const silence = waiting
      ? "This task has not started."
      : tail.state === "running"
        ? "No output yet."
        : "No output.";
    const cut = `This is the end of it. \`covey logs ${job}.${task}\` prints it all.`;
    const note =
      tail.trouble ??
      (tail.more ? `Reading on from ${size(tail.cursor)}…` : this.cut ? cut : !this.characters && silence);
    fill(this.note, note && prose(note));
    return tail.more ? 0 : waiting || tail.state === "running" ? 1 : 5;
  }

  append(stream, encoded) {
    const bytes = Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));
    let text = (this.decoders[stream] ??= new TextDecoder()).decode(bytes, { stream: true });
    // A progress bar redraws its line after a carriage return. Here each drawing gets a line.
    if (this.afterReturn && text[0] === "\n") text = text.slice(1);
    this.afterReturn = text.endsWith("\r");
    const piece = h(`span.${stream}`);
    piece.textContent = plain(text.replace(/\r\n?/g, "\n"), "\n\t");
    this.characters += piece.textContent.length;
    this.text.append(piece);
  }
}
