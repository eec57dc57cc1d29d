// Counts and money in words. Costs arrive as decimal strings, and are added as whole numbers so that no digit is lost.

const count = new Intl.NumberFormat("en-US").format;
const brief = new Intl.NumberFormat("en-US", { notation: "compact", maximumFractionDigits: 1 }).format;
const plural = (n, one, many = `${one}s`) => `${count(n)} ${n === 1 ? one : many}`;
const COST_DIGITS = 60;
const ONE_DOLLAR = 10n ** BigInt(COST_DIGITS);
const moneyFormats = new Map();

function exactCost(decimal) {
  const [whole, fraction = ""] = (decimal ?? "0").split(".");
  return BigInt(whole + fraction.padEnd(COST_DIGITS, "0").slice(0, COST_DIGITS));
}

// As the command line words it. A lower bound is marked, and is never rounded up.
function dollars(cost, complete, places = 4) {
  if (!complete && !cost) return "unknown";
  if (cost < ONE_DOLLAR) places = cost && cost < ONE_DOLLAR / 10000n ? 6 : 4;
  const key = `${places} ${complete}`;
  if (!moneyFormats.has(key)) {
    const digits = { minimumFractionDigits: places, maximumFractionDigits: places };
    moneyFormats.set(key, new Intl.NumberFormat("en-US", { ...digits, roundingMode: complete ? "halfEven" : "trunc" }));
  }
  return `${complete ? "" : "≥"}$${moneyFormats.get(key).format(`${cost}e-${COST_DIGITS}`)}`;
}

// The smallest of 1, 2, 5, 10, 20 and so on that is at least this.
const roundStep = (least) => [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(least))).find((n) => n >= least);
const axisDollars = new Intl.NumberFormat("en-US", { style: "currency", currency: "USD", notation: "compact", maximumSignificantDigits: 3 }).format;
