import { get } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { NONE, moment, plural, roughly, sentence } from "../lib/format.js";
import { choices, empty, estimate, heading, pager, prose, table } from "../lib/widgets.js";
import { hasEnded, progressBar, statusPill, tally } from "../parts/batch-state.js";
import { dropZone } from "../parts/submission.js";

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
export function batchList(view, { title, subtitle, route, above, none }) {
  const [filters, list] = [h("div"), h("section.card.flush", { "aria-label": "Batches" })];
  const search = h("input", {
    type: "search",
    value: view.query.search,
    maxlength: 255,
    placeholder: "Find by name, file or id",
    "aria-label": "Find by name, file or id",
    oninput: () => location.replace(view.with({ search: search.value.trim() })),
  });
  view.root.append(heading(title, subtitle, search, filters), above ?? "", list);

  const shown = () => (Object.hasOwn(FILTERS, view.query.show) ? view.query.show : "all");
  const load = () => get(route, { ...view.query, show: shown() });
  view.keepFresh(load, (page) => {
    const narrowed = Object.values(view.query).some((value) => value !== "all");
    if (document.activeElement !== search) search.value = view.query.search ?? "";
    patch(filters, choices(view, "Show", "show", FILTERS, shown()));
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
    name,
    queue_class: queueClass,
    eta_seconds: eta,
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
        h("a.name", { href: `#${view.path}/${batch.id}`, class: !name && "id" }, name ?? batch.id),
        batch.tenant && h("small", h("a", { href: view.with({ tenant: batch.tenant }) }, batch.tenant)),
        h("small.muted", waiting ? sentence(waiting.message) : models.join(", ")),
      ],
      statusPill(batch),
      [progressBar(batch), h("small.muted", state)],
      eta === null ? h("span.none", NONE) : estimate(roughly(eta)),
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
