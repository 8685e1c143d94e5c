// Writes numbers for people.

const WHOLE = new Intl.NumberFormat("en");
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

const count = (value) => WHOLE.format(value);
const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const compact = (value) => COMPACT.format(value);
const percent = (share) => `${Math.round(100 * share)}%`;
const signed = (value) => (value > 0 ? "+" : "") + number(value);

function number(value) {
  if (!Number.isFinite(value)) return "–";
  const size = Math.abs(value);
  if (size >= 1e4) return compact(value);
  const text = size > 0 && size < 1e-3 ? value.toExponential(1) : String(+value.toFixed(size >= 100 ? 1 : 3));
  return text.replace("-", "−");
}

function duration(seconds) {
  const units = [
    [3600, "h"],
    [60, "min"],
    [1, "s"],
    [1e-3, "ms"],
    [1e-6, "µs"],
  ];
  const [size, unit] = units.find(([size]) => seconds >= (size > 1 ? 2 : 1) * size) ?? [1, "s"];
  return `${+(seconds / size).toPrecision(3)} ${unit}`;
}

const clipped = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
