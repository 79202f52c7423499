import { get } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { count, duration, fullMoment, latency, plural, sentence } from "../lib/format.js";
import { bar, card, choices, empty, estimate, heading, prose, table } from "../lib/widgets.js";
import { hours, impactStats, slowdownStats } from "../parts/impact.js";
import { KINDS } from "../parts/timeline.js";

const SPANS = {
  "1h": "1 hour",
  "24h": "24 hours",
  "7d": "7 days",
  "30d": "30 days",
  "365d": "1 year",
};

export function report(view) {
  const since = () => view.query.since ?? "24h";
  const load = () => get("slackwater/v1/report", { since: since() });
  view.keepFresh(load, ({ start, end, total, backends, flex, tenants }) => {
    const subject = view.viewer.operator
      ? "What batch work gained, and what it cost chat"
      : "What your tenant was served";
    patch(
      view.root,
      heading(
        "Impact report",
        `${subject}, from ${fullMoment(start)} to ${fullMoment(end)}.`,
        choices(view, "Time span", "since", SPANS, since()),
      ),
      backends.length > 1 && card("All backends", impactStats(total)),
      backends.map(backendCard),
      tenants.length > 0 && tenantCard(tenants),
      flex.length > 0 && flexCard(flex),
      backends.length ? method(since()) : !tenants.length && nothing(view.viewer),
    );
    return 15_000;
  });
}

function backendCard(impact) {
  const { backend, batch_seconds: loaded, watched_seconds: watched, answers } = impact;
  return h(
    "section.card",
    { "data-key": `backend ${backend}`, "aria-label": backend },
    h(
      "div.backend",
      h("h2", backend),
      h(
        "p.muted",
        `${plural(answers, "answer")}. It had batch work for ${duration(loaded)} of the ${duration(watched)} watched.`,
      ),
    ),
    impactStats(impact),
    slowdownStats(impact),
    h(
      "div.halves",
      h("div", h("h3", "Chat's latency"), latencies(impact)),
      h("div", h("h3", "Where the time went"), reasons(impact)),
    ),
  );
}

function tenantCard(tenants) {
  const row = ({ tenant, answers, failed, input_tokens: input, output_tokens: output, used_hours: used }) => ({
    key: tenant,
    cells: [tenant, ...[answers, failed, input, output].map((n) => count(n)), estimate(hours(used))],
  });
  const figures = ["Answered", "Failed", "Tokens in", "Tokens out", "Engine-hours"];
  const columns = ["Tenant", ...figures.map((name) => [name, "number"])];
  const note =
    "These count what the engines ran, so they can differ from the result files: flex requests " +
    "are among them, and answers that were reused from an earlier batch are not.";
  return card("By tenant", table(columns, tenants.map(row)), h("p.muted.method", note));
}

function flexCard(classes) {
  const row = (one) => ({
    key: one.queue_class,
    cells: [
      one.queue_class,
      ...[one.answers, one.failed, one.refused, one.withdrawn].map((n) => count(n)),
      count(one.input_tokens + one.output_tokens),
      latency(one.wait_seconds),
      count(one.waits_over_10s),
    ],
  });
  const figures = ["Answered", "Failed", "Refused", "Withdrawn", "Tokens", "Mean wait", "Over 10 s"];
  const columns = ["Class", ...figures.map((name) => [name, "number"])];
  return card("Flex requests", table(columns, classes.map(row)));
}

function latencies({ chat, chat_with_batch: beside, chat_without_batch: alone }) {
  if (!chat.seconds) return h("p.muted", "No chat was timed in this time.");
  const row = (label, show) => ({ cells: [label, show(alone), show(beside)] });
  const mean = (name) => (one) => latency(one[name]);
  const percentiles = ["p50", "p95"];
  const rows = (label, name) => [
    row(`${label}, mean`, mean(`${name}_seconds`)),
    ...percentiles.map((p) => row(`${label}, ${p}`, (one) => latency(one[`${name}_${p}_seconds`]))),
  ];
  return table(
    ["Batch load", ["Without", "number"], ["With", "number"]],
    [
      ...rows("Time to first token", "ttft"),
      ...rows("Time per output token", "tpot"),
      row("Time with chat", (one) => duration(one.seconds)),
    ],
  );
}

function reasons({ reasons: all, watched_seconds: watched }) {
  const item = ({ kind, message, seconds }) =>
    h(
      "li",
      h("div.spread", h("span", sentence(message)), h("span.muted", duration(seconds))),
      bar(null, [kind === "idle" ? "muted" : KINDS[kind].tone, seconds / watched]),
    );
  return h("ul.list", all.filter((one) => one.seconds >= 0.5).map(item));
}

function method(since) {
  return h(
    "p.muted.method",
    prose(
      "~ marks an estimate. The slowdown compares random windows with and without batch work. The latency " +
        "table does not: batch work leaves when chat is busiest, so its two columns are not the same " +
        `chats. The same report in a terminal: \`slackwater report --since ${since}\`.`,
    ),
  );
}

function nothing({ operator }) {
  const help = prose(
    "A worker watches every backend, with or without work. `slackwater backends` shows whether one does.",
  );
  return h("div.card", empty("Nothing was recorded in this time", operator && h("p", help)));
}
