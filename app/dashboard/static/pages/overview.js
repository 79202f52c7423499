import { get } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { compact, count, duration, moment, plural, sentence } from "../lib/format.js";
import { bar, card, choices, empty, heading, notice, prose } from "../lib/widgets.js";
import { backendSummary, backendTable, holdSwitch } from "../parts/backends.js";
import { impactStats, slowdownStats } from "../parts/impact.js";
import { KINDS, Timeline } from "../parts/timeline.js";
import { loadTitles, titleOf } from "../parts/titles.js";

const SPANS = {
  "5m": "5 min",
  "1h": "1 hour",
  "24h": "24 hours",
  "7d": "7 days",
  "30d": "30 days",
};
const REFRESH_MS = 1000;
const EVENTS_SHOWN = 8;

export function overview(view) {
  const timeline = new Timeline(view.signal);
  const [top, summary, side] = [h("div.rows"), h("div"), h("div.rows")];
  const body = h(
    "div.columns",
    { hidden: true },
    h("section.card", summary, timeline.element),
    side,
  );
  view.root.append(top, body);

  let kept, drawn;
  async function history(backend, since) {
    // A point that stands for half an hour does not change every second.
    const fresh = kept && Date.now() - kept.at < 250 * kept.data.width;
    if (!fresh || kept.backend !== backend || kept.since !== since) {
      const data = await get("dashboard/timeline", { backend, since });
      kept = { backend, since, data, at: Date.now() };
    }
    return kept.data;
  }

  async function load() {
    const since = Object.hasOwn(SPANS, view.query.since) ? view.query.since : "5m";
    const [fleet, queues, suspects] = await Promise.all(
      ["slackwater/v1/backends", "dashboard/queues", "slackwater/v1/suspects"].map((path) =>
        get(path),
      ),
    );
    const backend = fleet.data.find((one) => one.name === view.query.backend) ?? fleet.data[0];
    await loadTitles(suspects.data.map((batch) => batch.batch_id));
    const past = backend && (await history(backend.name, since));
    return { since, fleet, queues, suspects: suspects.data, backend, past };
  }

  view.keepFresh(load, ({ since, fleet, queues, suspects, backend, past }) => {
    const several = fleet.data.length > 1;
    const hasOwnStops = backend?.stops.some((stop) => !/^hold:(all|timetable)/.test(stop));
    const queued = queues.some((queue) => queue.batches > 0);
    patch(
      top,
      heading(
        "Overview",
        null,
        choices(view, "Time span", "since", SPANS, since),
        holdSwitch(view, several ? "Hold all batch work" : "Hold batch work", fleet.held),
      ),
      notices(fleet, suspects),
      (several || hasOwnStops) && backendTable(view, fleet.data, backend),
      !backend && noBackends(),
    );
    body.hidden = !backend;
    if (backend) {
      const figures = [impactStats(past.impact), slowdownStats(past.impact)];
      patch(summary, backendSummary(backend, queued), figures);
      patch(side, queueCard(queues), eventCard(past));
      if (past !== drawn) timeline.show((drawn = past));
    }
    return REFRESH_MS;
  });
}

function notices(fleet, suspects) {
  const suspected = ({ batch_id: id, tenant, held, suspects: requests }) => {
    const batch = [h("a", { href: `#/tenants/${id}` }, titleOf(id)), `, of the tenant ${tenant}`];
    // One crash says nothing about the requests that happened to be open.
    const open = `A backend stopped answering while it had ${plural(requests, "request")} of `;
    return held
      ? notice("bad", h("b", "A batch is held: it may crash the engine. "), "It is ", batch, ".")
      : notice("quiet", open, batch, ". They run again, a few at a time.");
  };
  const exempt = fleet.data.filter((one) => one.state !== "held").map((one) => one.name);
  return h(
    "div.rows",
    { "data-key": "notices" },
    fleet.held &&
      notice(
        "held",
        h("b", `Batch work is held${exempt.length ? `, except on ${exempt.join(", ")}` : ""}. `),
        `Nothing is sent${exempt.length ? " to the other backends" : ""}, also after a restart, and `,
        "chat is still watched. Batches' windows keep running.",
      ),
    fleet.dispatcher_slots === 0 &&
      notice(
        "bad",
        h("b", "No worker is running. "),
        prose("Batches wait, and backends are not watched. Start `slackwater worker`."),
      ),
    fleet.warnings.map((warning) => notice("warn", prose(sentence(warning)))),
    suspects.map(suspected),
  );
}

function noBackends() {
  const help = prose("Add a vLLM server with `slackwater backends add http://localhost:8000`.");
  return h("div.card", empty("No backends yet", h("p", help)));
}

function queueCard(queues) {
  const size = (queue) => queue.requests + queue.flex.requests;
  const most = Math.max(1, ...queues.map(size));
  const flexLine = ({ requests, running, longest_wait_seconds: longest }) =>
    `Flex: ${count(requests - running)} waiting, ${count(running)} running` +
    (longest >= 1 ? `, longest wait ${duration(longest)}` : "");
  const item = (queue) => {
    const { queue_class: name, batches, tokens, flex } = queue;
    const busy = batches > 0 || flex.requests > 0;
    return h(
      "li",
      h(
        "div.spread",
        h("b", name),
        h("span", { class: !busy && "muted" }, busy ? plural(size(queue), "request") : "empty"),
      ),
      bar(null, ["batch", size(queue) / most]),
      batches > 0 &&
        h(
          "small.muted",
          `${plural(batches, "batch", "batches")}, ~${compact(tokens)} prompt tokens`,
        ),
      flex.requests > 0 && h("small.muted", flexLine(flex)),
    );
  };
  return card("Queue by class", h("ul.list", queues.map(item)));
}

function eventCard({ episodes, changes, episodes_left_out: leftOut }) {
  const backOff = ({ kind, message, start, end, seconds, pauses }) => ({
    at: start,
    tone: KINDS[kind].tone,
    what: sentence(message),
    more: [
      `for ${duration(seconds)}`,
      end - start > 2 * seconds + 60 && ` in all, until ${moment(end)}`,
      pauses >= 0.5 && `, ${plural(pauses, "pause")}`,
    ],
  });
  const change = ({ applied_at: at, version, author, reason, restores }) => ({
    at,
    tone: "ink",
    what: h("a", { href: `#/contract?version=${version}` }, `Contract version ${version}`),
    more: [restores !== null && `restores ${restores}, `, `by ${author}`, reason && `: ${reason}`],
  });
  const events = [...episodes.map(backOff), ...changes.map(change)].sort((a, b) => b.at - a.at);
  const item = ({ at, tone, what, more }) =>
    h(
      "li",
      h("i.swatch", { class: tone }),
      h("div", what, h("small.muted", moment(at), " ", more)),
    );
  const earlier = events.slice(EVENTS_SHOWN);
  return card(
    "Back-offs and changes",
    events.length
      ? h("ul.list.events", events.slice(0, EVENTS_SHOWN).map(item))
      : h("p.muted", "None in this time. When batch work gives way, the reason shows here."),
    earlier.length > 0 &&
      h(
        "details",
        h("summary", `${count(earlier.length)} earlier`),
        h("ul.list.events", earlier.map(item)),
        leftOut > 0 && h("p.muted", `${count(leftOut)} more are left out.`),
      ),
  );
}
