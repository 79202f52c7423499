import { h } from "../lib/dom.js";
import { NONE, count, duration, latency, percent, plural, times } from "../lib/format.js";
import { estimate, stats } from "../lib/widgets.js";

export const NO_PERCENTILES = "Chat's p50 and p95 are not measured: only the plugin does that.";

export const hasPercentiles = (chat) => (chat.ttft_p50_seconds ?? chat.tpot_p50_seconds) !== null;

/** Chat's measured latency beside batch work, each figure above the same without. */
export function percentileStats({ chat, chat_with_batch: beside, chat_without_batch: alone }) {
  if (!hasPercentiles(chat)) return chat.seconds > 0 && h("p.muted.percentiles", NO_PERCENTILES);
  const one = (label, name) => {
    const [loaded, unloaded] = [beside[name], alone[name]];
    if (loaded === null) return [label, latency(unloaded), unloaded && "without batch work"];
    const other = unloaded === null ? "with batch work" : `${latency(unloaded)} without batch work`;
    return [label, latency(loaded), other];
  };
  return h(
    "div.percentiles",
    stats(
      one("First token, p50", "ttft_p50_seconds"),
      one("First token, p95", "ttft_p95_seconds"),
      one("Per token, p50", "tpot_p50_seconds"),
      one("Per token, p95", "tpot_p95_seconds"),
    ),
  );
}

/** The four figures that say whether batch work is worth it. */
export function impactStats(impact) {
  const { chat, input_tokens: input, output_tokens: output, wasted_tokens: wasted } = impact;
  const { ttft_slowdown: ttft, tpot_slowdown: tpot } = impact;
  return stats(
    [
      "Chat within its bound",
      estimate(percent(chat.within_bound)),
      chat.seconds ? `of ${duration(chat.seconds)} with chat` : "no chat was timed",
    ],
    [
      "Chat beside batch work",
      estimate(times(tpot)),
      times(tpot ?? ttft) === NONE
        ? "no chat met batch work"
        : `per token; first token ${times(ttft)}`,
    ],
    ["Tokens gained", count(input + output), `${count(input)} in, ${count(output)} out`],
    ["Tokens wasted", count(wasted), `${plural(impact.pauses, "request")} paused`],
  );
}
