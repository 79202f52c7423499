import { h } from "../lib/dom.js";
import { NONE, count, duration, latency, plural, times } from "../lib/format.js";
import { estimate, stats } from "../lib/widgets.js";

const FIGURES = {
  ttft_p50: "First token, p50",
  ttft_p95: "First token, p95",
  tpot_p50: "Per token, p50",
  tpot_p95: "Per token, p95",
};
const CLOCKS = {
  client: "by a client",
  gateway: "at the gateway",
  plugin: "by the plugin",
  metrics: "from /metrics, which show the first token only if its median may be beyond the bound",
};
const VERDICTS = { within: "Within its bound", beyond: "Beyond its bound", unclear: "No verdict yet" };

export const hours = (value) => (value == null ? NONE : value.toFixed(value < 10 ? 2 : 0));

/** Chat's slowdown as control windows measured it. */
export function slowdownStats({ slowdown }) {
  if (!Object.keys(FIGURES).some((name) => slowdown?.[name])) return false;
  const stat = ([name, label]) => {
    const found = slowdown[name];
    if (!found) return [label, NONE, "not measured"];
    const interval = `${found.low.toFixed(2)} to ${found.high.toFixed(2)}`;
    return [label, times(found.ratio), `${interval}, of ${latency(found.control_seconds)} alone`];
  };
  const clocks = slowdown.clocks.map((clock) => CLOCKS[clock]).join(" and ");
  return h(
    "div.percentiles",
    stats(...Object.entries(FIGURES).map(stat)),
    h("p.muted", `Chat's slowdown with its 95% interval, timed ${clocks}.`),
  );
}

/** The four figures that say whether batch work is worth it. */
export function impactStats(impact) {
  const { slowdown, input_tokens: input, output_tokens: output } = impact;
  const chat = slowdown?.blocks
    ? [VERDICTS[slowdown.verdict], `by ${plural(slowdown.blocks, "control window")}`]
    : [NONE, slowdown ? "no control window yet" : "measured for each backend"];
  // Those that a hold closes are not counted, so a zero would not mean that no work was lost.
  const closed = impact.pauses > 0 && `${plural(impact.pauses, "request")} closed to give way`;
  return stats(
    ["Chat", ...chat],
    ["Engine-hours spare", hours(impact.spare_hours), `no chat, in ${duration(impact.watched_seconds)} watched`],
    ["Engine-hours used", estimate(hours(impact.used_hours)), closed],
    ["Tokens gained", count(input + output), `${count(input)} in, ${count(output)} out`],
  );
}
