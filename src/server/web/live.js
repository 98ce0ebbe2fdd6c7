// The live view, from GET /status.

import { request } from "./api.js";
import { byId, element } from "./dom.js";

const POLL_MS = 500;
const RATE_POLLS = 4; // Rates are over so many of those.

const ratio = (/** @type {number} */ part, /** @type {number} */ whole) => (whole > 0 ? Math.min(part / whole, 1) : 0);
const percent = (/** @type {number} */ share) => `${Math.round(100 * share)}%`;

/** @param {number} bytes */
function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

/** @param {Record<string, number>} shares By class. */
function bar(shares) {
  const parts = Object.entries(shares).map(([name, share]) => {
    const part = element(`span.${name}`);
    part.style.width = `${100 * share}%`;
    return part;
  });
  return element("div.bar", ...parts);
}

function showFigures(now, before) {
  const rate = (name) => Math.round((now[name] - before[name]) / (now.time - before.time) || 0).toLocaleString();
  const figures = {
    "Output tokens/s": rate("generation_tokens"),
    "Prefill tokens/s": rate("prefilled_tokens"),
    "Running, waiting": `${now.running}, ${now.waiting}`,
    "KV cache in use": percent(now.cache_usage),
    "Prefix cache hits": percent(ratio(now.prefix_hits, now.prefix_queries)),
    ...(now.expert_hit_rate !== null && { "Expert cache hits": percent(now.expert_hit_rate) }),
  };
  const tiles = Object.entries(figures).map(([name, value]) => element("div", element("dt", name), element("dd", value)));
  byId("figures").replaceChildren(...tiles);
}

// Time runs to the right, and the stages downwards. A step is a line from its launch to its end.
function showSteps({ steps, busy_seconds: stages }) {
  const svg = byId("steps");
  const line = (attributes) => {
    const made = document.createElementNS(svg.namespaceURI, "line");
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    return made;
  };
  const span = steps.length > 0 ? steps.at(-1).end - steps[0].start : 0;
  const x = (time) => 1 + (98 * (time - steps[0].start)) / span;
  const kind = (step) => (step.prefill_rows > 0 ? "prefill" : step.tokens > 0 ? "decode" : "stale");
  svg.setAttribute("viewBox", `0 0 100 ${stages.length}`);
  svg.replaceChildren(
    ...stages.slice(1).map((_, i) => line({ x1: 0, x2: 100, y1: i + 1, y2: i + 1 })),
    ...steps.map((step) => line({ class: kind(step), x1: x(step.start), x2: x(step.end), y1: 0, y2: stages.length })),
  );
  byId("span").value = steps.length > 0 ? `${steps.length} in ${Math.round(1000 * span)} ms` : "none yet";
}

function showAcceptance({ drafts, accepted_per_position: accepted }) {
  byId("drafts").hidden = accepted.length === 0;
  const rows = accepted.map((count, i) => {
    const share = ratio(count, drafts);
    return element("div.position", `${i + 1}`, bar({ decode: share }), element("span", percent(share)));
  });
  byId("acceptance").replaceChildren(...rows);
}

function showRanks(now, before) {
  const rows = now.ranks.map((rank, i) => {
    const load = ratio(now.busy_seconds[rank.stage] - before.busy_seconds[rank.stage], now.time - before.time);
    const share = (bytes) => ratio(bytes, rank.budget_bytes);
    const last = rank.first_layer + rank.layer_count - 1;
    const layers = rank.layer_count > 1 ? `layers ${rank.first_layer}–${last}` : `layer ${last}`;
    const rest = rank.total_bytes - rank.weight_bytes - rank.cache_bytes;
    return element(
      "div.rank",
      element("p", element("span", `${i}: ${rank.device}`), element("span", `${percent(load)} load`)),
      element("p", element("span", layers), element("span", `${size(rank.total_bytes)} of ${size(rank.budget_bytes)}`)),
      bar({ weights: share(rank.weight_bytes), cache: share(rank.cache_bytes), rest: share(rest) }),
      bar({ load }),
    );
  });
  byId("ranks").replaceChildren(...rows);
}

// The steps since the server was last idle, since a long pause would squeeze them together.
function latestRun(steps) {
  const PAUSE_SECONDS = 0.1;
  return steps.slice(steps.findLastIndex((step, i) => i === 0 || step.start - steps[i - 1].end > PAUSE_SECONDS));
}

export async function startLiveView() {
  const notice = byId("notice");
  for (let history = []; ; await new Promise((resolve) => setTimeout(resolve, POLL_MS))) {
    if (document.hidden) continue;
    try {
      const now = await (await request("status")).json();
      history = [...history.slice(-RATE_POLLS), now];
      byId("model").textContent = now.model;
      showFigures(now, history[0]);
      showSteps({ ...now, steps: latestRun(now.steps) });
      showAcceptance(now);
      showRanks(now, history[0]);
      notice.hidden = true;
    } catch (error) {
      history = [];
      notice.textContent = error instanceof TypeError ? "The server cannot be reached." : error.message;
      notice.hidden = false;
    }
  }
}
