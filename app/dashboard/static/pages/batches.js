import { get } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { NONE, moment, plural, roughly, sentence } from "../lib/format.js";
import { choices, empty, estimate, heading, pager, prose, table } from "../lib/widgets.js";
import { forecastRange, hasEnded, outlookPill, progressBar, statusPill, tally } from "../parts/batch-state.js";
import { dropZone } from "../parts/submission.js";
import { loadTitles, titleOf } from "../parts/titles.js";

const FILTERS = { all: "All", open: "Open", ended: "Ended", errors: "With errors" };
const COLUMNS = [
  ["Batch", "lead"],
  "Status",
  ["Progress", "progress"],
  ["Time left", "number"],
  "Class",
  ["Created", "number"],
];

export function batches(view) {
  batchList(view, { title: "Batches", route: "dashboard/batches", above: dropZone(view), none });
}

/** `route` gives the batches, and each leads to the page below this one's path. */
export function batchList(view, { title, subtitle, route, above, none, findBy = "name, file or id" }) {
  const [filters, list] = [h("div.controls"), h("section.card.flush", { "aria-label": "Batches" })];
  const search = h("input", {
    type: "search",
    value: view.query.search,
    maxlength: 255,
    placeholder: `Find by ${findBy}`,
    "aria-label": `Find by ${findBy}`,
    oninput: () => location.replace(view.with({ search: search.value.trim() })),
  });
  view.root.append(heading(title, subtitle, search, filters), above ?? "", list);

  const shown = () => (Object.hasOwn(FILTERS, view.query.show) ? view.query.show : "all");
  async function load() {
    const page = await get(route, { ...view.query, show: shown() });
    await loadTitles(page.data.map((batch) => batch.id));
    return page;
  }
  view.keepFresh(load, (page) => {
    const narrowed = Object.values(view.query).some((value) => value !== "all");
    if (document.activeElement !== search) search.value = view.query.search ?? "";
    const { tenant } = view.query;
    const chosen = tenant && shown() === "all" ? null : shown();
    patch(
      filters,
      tenant && h("a.button", { href: view.with({ tenant: null }) }, `Tenant: ${tenant} ×`),
      choices(view, "Show", "show", FILTERS, chosen, { all: { tenant: null } }),
    );
    const rows = page.data.map((batch) => row(view, batch));
    const showAll = h("a.button", { href: `#${view.path}` }, "Show all");
    const nothing = narrowed ? empty("No batch matches", showAll) : none();
    patch(
      list,
      rows.length ? table(COLUMNS, rows, { stack: true }) : nothing,
      pager(view, "More batches", page),
    );
    return page.data.every(hasEnded) ? 3000 : 1000;
  });
}

function row(view, batch) {
  const {
    queue_class: queueClass,
    eta_seconds: left,
    forecast,
    waiting,
    models,
    validation_errors: problems,
  } = batch.slackwater;
  const { total, words } = tally(batch);
  const state = total ? words : problems > 0 && `${plural(problems, "problem")} in the file`;
  return {
    key: batch.id,
    cells: [
      [
        h("a.name", { href: `#${view.path}/${batch.id}`, title: batch.id }, titleOf(batch.id)),
        batch.tenant && h("small", h("a", { href: view.with({ tenant: batch.tenant }) }, batch.tenant)),
        h("small.muted", waiting ? sentence(waiting.message) : models.join(", ")),
      ],
      h("div.controls", statusPill(batch), forecast?.reason && outlookPill(forecast.outlook)),
      [progressBar(batch), h("small.muted", state)],
      left === null
        ? h("span.none", NONE)
        : [estimate(roughly(left)), forecast && h("small.muted", forecastRange(forecast))],
      queueClass,
      moment(batch.created_at),
    ],
  };
}

function none() {
  const line = {
    custom_id: "1",
    method: "POST",
    url: "/v1/chat/completions",
    body: { model: "your-model", messages: [{ role: "user", content: "Hello" }] },
  };
  return empty(
    "No batches yet",
    h("p", prose("Drop a file above, or run `slackwater submit FILE`. Each line looks like this:")),
    h("pre", JSON.stringify(line)),
  );
}
