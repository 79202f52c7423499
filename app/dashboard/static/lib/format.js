export const NONE = "–";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const DAY = { month: "short", day: "numeric" };
const TIME = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const timeOfDay = new Intl.DateTimeFormat("en", { ...TIME, second: "2-digit" });
const minuteOfDay = new Intl.DateTimeFormat("en", TIME);
const dayAndTime = new Intl.DateTimeFormat("en", { ...DAY, ...TIME });
const dateAndTime = new Intl.DateTimeFormat("en", { ...DAY, ...TIME, year: "numeric" });

export const count = (value) => (value == null ? NONE : whole.format(value));
export const compact = (value) => (value < 10_000 ? count(value) : short.format(value));
export const plural = (value, one, many = `${one}s`) =>
  `${count(value)} ${Math.round(value) === 1 ? one : many}`;
export const times = (ratio) => (ratio == null ? NONE : `${ratio.toFixed(2)}×`);
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Rounded down, so that 100% means all of it. */
export const percent = (share) =>
  share == null ? NONE : `${Math.floor(share * 1000 + 1e-6) / 10}%`;

export function decimal(value) {
  return value == null || value >= 10 ? count(value) : String(Number(value.toPrecision(2)));
}

export function latency(seconds) {
  if (seconds == null) return NONE;
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return `${(seconds * 1000).toFixed(seconds < 0.02 ? 1 : 0)} ms`;
}

export function duration(seconds) {
  const total = Math.max(0, Math.round(seconds));
  const parts = [
    [Math.floor(total / 86400), "d"],
    [Math.floor(total / 3600) % 24, "h"],
    [Math.floor(total / 60) % 60, "min"],
    [total % 60, "s"],
  ];
  const first = parts.findIndex(([value]) => value);
  if (first < 0) return "0 s";
  const shown = parts.slice(first, first + 2).filter(([value]) => value);
  return shown.map((part) => part.join(" ")).join(" ");
}

/** A forecast is not good to the second. */
export const roughly = (seconds) =>
  duration(seconds < 120 ? seconds : 60 * Math.round(seconds / 60));

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(size || 1) / 10));
  return `${decimal(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const fullMoment = (seconds) => dateAndTime.format(seconds * 1000);

/** It leaves out what today's date makes plain. */
export function moment(seconds, toTheSecond = true) {
  const [date, today] = [new Date(seconds * 1000), new Date()];
  if (date.getFullYear() !== today.getFullYear()) return fullMoment(seconds);
  if (date.toDateString() !== today.toDateString()) return dayAndTime.format(date);
  return (toTheSecond ? timeOfDay : minuteOfDay).format(date);
}

export function excerpt(text, length) {
  return text.length > length ? `${text.slice(0, length)}…` : text;
}
