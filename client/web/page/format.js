// Numbers and times in words.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const tenths = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const hundredths = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
export const brief = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;

export const number = (value) => (value < 1 ? hundredths : value < 100 ? tenths : whole).format(value);
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);

export function size(bytes) {
  let power = 0;
  for (; bytes >= 1024 && power < 5; power++) bytes /= 1024;
  return `${number(bytes)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 0.0005) return "0s";
  if (seconds < 1) return `${Math.round(seconds * 1000)}ms`;
  if (seconds < 10) return `${tenths.format(seconds)}s`;
  const units = [
    [86400, "d"],
    [3600, "h"],
    [60, "m"],
    [1, "s"],
  ];
  const at = units.findIndex(([length]) => seconds >= length);
  const [[large, name], [small, lesser] = []] = units.slice(at);
  const rest = small ? Math.floor((seconds % large) / small) : 0;
  return `${Math.floor(seconds / large)}${name}${rest ? ` ${rest}${lesser}` : ""}`;
}

/** The time of day, with the date unless it is today's. */
export function clock(epoch, withSeconds = true) {
  const time = new Date(epoch * 1000);
  const today = time.toDateString() === new Date().toDateString();
  const date = today ? "" : `${time.toLocaleDateString("en", { month: "short", day: "numeric" })} `;
  return date + time.toTimeString().slice(0, withSeconds ? 8 : 5);
}

/** Ids that are close get hues that are far apart. */
export const jobColour = (id) => `oklch(${[0.7, 0.78, 0.63][id % 3]} 0.135 ${(id * 137.508 + 115) % 360})`;
