// Number formatting, and aggregation of arrays.
const formatFixed = (value, digits) => (value == null ? "–" : value.toFixed(digits));
const formatPercent = (value) => (value == null ? "–" : `${Math.round(100 * value)}%`);
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** Formats with three significant digits. */
function formatNumber(value) {
  if (value == null) return "–";
  return value && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e6) ? value.toExponential(2) : String(+value.toPrecision(3));
}

/** Returns about `count` round numbers in [low, high]. */
function computeTicks(low, high, count, minStep = 0) {
  const decade = 10 ** Math.floor(Math.log10((high - low) / count));
  const step = Math.max(minStep, decade * [1, 2, 5, 10].find((digit) => digit * decade * count >= (high - low) * 0.999));
  const firstIndex = Math.ceil(low / step - 1e-9);
  return Array.from({ length: Math.floor(high / step + 1e-9) - firstIndex + 1 }, (_, index) => +((firstIndex + index) * step).toPrecision(10));
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const computeRange = (values) => values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
const computeMean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const computeSd = (values, mean = computeMean(values)) => (values.length > 1 ? Math.sqrt(values.reduce((sum, value) => sum + (value - mean) ** 2, 0) / (values.length - 1)) : null);
const computeMedian = (values, sorted = [...values].sort((a, b) => a - b)) => computeMean([sorted[(values.length - 1) >> 1], sorted[values.length >> 1]]);
const findMinBy = (items, getCost) => items.reduce((best, item) => (getCost(item) < getCost(best) ? item : best), items[0]);

function groupBy(items, getKey) {
  const groups = new Map();
  for (const item of items) {
    const key = getKey(item);
    groups.has(key) ? groups.get(key).push(item) : groups.set(key, [item]);
  }
  return groups;
}
