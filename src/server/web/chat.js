// The conversation, which lasts as long as the browser's tab.

import { streamChat } from "./api.js";
import { byId, element } from "./dom.js";
import { showMarkdown } from "./markdown.js";

/**
 * A message in OpenAI's form, and what is shown under it.
 * @typedef {{message: object, speed?: string, error?: string}} Turn
 */

/** @type {Turn[]} */
let turns = JSON.parse(sessionStorage.getItem("turns") ?? "[]");
/** @type {AbortController | null} */
let answering = null;

const form = byId("composer");
const log = byId("messages");
const fields = [...byId("settings").querySelectorAll("input, textarea")];

// One answer on the page.
class AnswerView {
  thoughts = element("div");
  reasoning = element("details.reasoning", element("summary", "Reasoning"), this.thoughts);
  content = element("div.content");
  calls = element("div");
  speed = element("p.speed");
  error = element("p.error");
  root = element("article.assistant", this.reasoning, this.content, this.calls, this.speed, this.error);

  /** @param {Turn} turn */
  show({ message, speed, error }) {
    this.reasoning.hidden = !message.reasoning;
    this.thoughts.textContent = message.reasoning ?? "";
    showMarkdown(this.content, message.content);
    this.calls.replaceChildren(...(message.tool_calls ?? []).map(callView));
    this.speed.textContent = speed ?? "";
    this.error.textContent = error ?? "";
    return this.root;
  }
}

// The latest answer's calls that have no result yet.
function openCalls() {
  const last = turns.findLastIndex((turn) => turn.message.role !== "tool");
  const results = turns.slice(last + 1).map((turn) => turn.message.tool_call_id);
  return (turns[last]?.message.tool_calls ?? []).filter((call) => !results.includes(call.id));
}

/** The page runs no tool: the user types each result. */
function callView(call) {
  const view = element("div.call", element("strong", call.function.name), element("pre", call.function.arguments));
  if (answering || !openCalls().includes(call)) return view;
  const result = Object.assign(element("input"), { placeholder: "The tool's result", ariaLabel: "Result" });
  const reply = element("form", result, element("button", "Return"));
  reply.onsubmit = (event) => {
    event.preventDefault();
    const next = [...turns, { message: { role: "tool", tool_call_id: call.id, content: result.value } }];
    reply.remove();
    if (openCalls().length === 1) return void answer(next);
    turns = next;
    showAll();
  };
  view.append(reply);
  return view;
}

/** @param {Turn} turn */
function turnView(turn) {
  const { role, content } = turn.message;
  if (role === "assistant") return new AnswerView().show(turn);
  return role === "tool" ? element("article.tool", element("pre", content)) : element("article.user", content);
}

function showControls() {
  byId("send").hidden = answering !== null;
  byId("stop").hidden = answering === null;
  byId("retry").disabled = byId("clear").disabled = answering !== null || turns.length === 0;
}

// Turns come and go only at the end. The others stay as they are, with any reasoning that has been unfolded.
function showAll() {
  while (log.children.length > turns.length) log.lastChild.remove();
  log.append(...turns.slice(log.children.length).map(turnView));
  log.scrollTop = log.scrollHeight;
  showControls();
}

function requestBody() {
  const { system, tools, ...numbers } = Object.fromEntries(
    fields.filter((field) => field.value.trim() !== "").map((field) => [field.name, field.value]),
  );
  const said = turns.map((turn) => turn.message).filter((each) => each.role !== "assistant" || each.content || each.tool_calls);
  const body = {
    messages: system ? [{ role: "system", content: system }, ...said] : said,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
  for (const [name, value] of Object.entries(numbers)) body[name] = Number(value);
  try {
    return tools ? { ...body, tools: JSON.parse(tools) } : body;
  } catch (error) {
    throw new Error(`The tools in Settings are not JSON: ${error.message}`);
  }
}

/** Adds a chunk's delta to its message. */
function absorb(message, delta) {
  message.content += delta.content ?? "";
  if (delta.reasoning) message.reasoning = (message.reasoning ?? "") + delta.reasoning;
  for (const part of delta.tool_calls ?? []) {
    message.tool_calls ??= [];
    const call = (message.tool_calls[part.index] ??= { id: part.id, type: "function", function: { name: "", arguments: "" } });
    call.function.name += part.function.name ?? "";
    call.function.arguments += part.function.arguments ?? "";
  }
}

/** Returns a function that describes the speed so far. The first tokens' wait is the prompt's, and is left out. */
function speedometer() {
  const start = performance.now();
  let first = null;
  return (/** @type {number} */ tokens) => {
    const now = performance.now();
    first ??= { tokens, time: now };
    const rate = ((tokens - first.tokens) * 1000) / (now - first.time);
    const speed = rate > 0 && Number.isFinite(rate) ? ` at ${rate.toFixed(1)} tokens/s` : "";
    return `${tokens} tokens${speed}, the first after ${((first.time - start) / 1000).toFixed(2)} s`;
  };
}

/** The arguments of its calls may be cut short too. */
const cutShort = ({ message: { tool_calls, ...message }, speed }, error) => ({ message, speed, error });

function save() {
  sessionStorage.setItem("settings", JSON.stringify(Object.fromEntries(new FormData(form))));
  sessionStorage.setItem("turns", JSON.stringify(answering ? turns.with(-1, cutShort(turns.at(-1), "Stopped.")) : turns));
}

/**
 * Goes on to these turns, and answers them. If the server refuses, it goes back, and returns false.
 * @param {Turn[]} next
 */
async function answer(next) {
  const before = turns;
  turns = next;
  byId("refusal").textContent = "";
  answering = new AbortController();
  for (const unanswered of log.querySelectorAll("form")) unanswered.remove();
  showAll();
  /** @type {Turn} */
  let turn = { message: { role: "assistant", content: "" } };
  const view = new AnswerView();
  let frame = null;
  const draw = () => {
    cancelAnimationFrame(frame);
    frame = null;
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    view.show(turn);
    if (follows) log.scrollTop = log.scrollHeight;
  };
  turns.push(turn);
  log.append(view.show(turn));
  const measure = speedometer();
  let finish = null;
  let failure = null;
  try {
    for await (const { choices, usage } of streamChat(requestBody(), answering.signal)) {
      if (choices.length === 0) continue;
      absorb(turn.message, choices[0].delta);
      finish = choices[0].finish_reason;
      if (usage.completion_tokens > 0) turn.speed = measure(usage.completion_tokens);
      frame ??= requestAnimationFrame(draw);
    }
    if (finish === "length") failure = "The answer reached its limit of tokens.";
  } catch (error) {
    failure = answering.signal.aborted ? "Stopped." : error.message;
  }
  const refused = failure && !turn.speed && !answering.signal.aborted;
  if (failure) turns[turns.length - 1] = turn = cutShort(turn, failure);
  answering = null;
  draw();
  if (refused) {
    turns = before;
    byId("refusal").textContent = failure;
    log.replaceChildren();
    showAll();
  }
  showControls();
  if (document.hidden) save();
  return !refused;
}

export function startChat() {
  const settings = JSON.parse(sessionStorage.getItem("settings") ?? "{}");
  for (const field of fields) field.value = settings[field.name] ?? "";
  // It is the last event that a phone's browser is sure to send.
  document.addEventListener("visibilitychange", save);

  const draft = byId("draft");
  form.onsubmit = async (event) => {
    event.preventDefault();
    const content = draft.value;
    if (answering || content.trim() === "") return;
    draft.value = "";
    if (!(await answer([...turns, { message: { role: "user", content } }]))) draft.value = content + draft.value;
  };
  draft.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  form.addEventListener("invalid", () => (byId("settings").open = true), true);
  byId("stop").onclick = () => answering.abort();
  byId("retry").onclick = () => answer(turns.at(-1).message.role === "assistant" ? turns.slice(0, -1) : [...turns]);
  byId("clear").onclick = () => {
    turns = [];
    byId("refusal").textContent = "";
    showAll();
  };
  showAll();
}
