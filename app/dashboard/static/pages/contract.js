import { get, post } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { count, latency, moment, times } from "../lib/format.js";
import {
  ask,
  card,
  field,
  heading,
  notice,
  pill,
  prose,
  table,
  toast,
} from "../lib/widgets.js";

const CONTRACT = "slackwater/v1/contract";
const EVIDENCE = {
  passed: ["good", "Validated"],
  failed: ["bad", "Failed validation"],
  stale: ["warn", "Stale report"],
  none: ["quiet", "No report"],
};

export function contract(view) {
  async function load() {
    const [live, history] = await Promise.all([
      get(CONTRACT),
      get(`${CONTRACT}/history`, { after: view.query.after, limit: 10 }),
    ]);
    const wanted = view.query.version ?? live.version;
    const shown =
      String(wanted) === String(live.version) ? live : await get(CONTRACT, { version: wanted });
    const changes = shown.version > 0 && (await differences(shown.version - 1, shown.version));
    return { live, shown, history, changes };
  }

  view.keepFresh(load, ({ live, shown, history, changes }) => {
    const target = shown.live ? shown.rollback_to : shown.version;
    const words = card(
      "In plain words",
      Object.entries(shown.explanation).map(section),
      source(shown),
    );
    const changed =
      changes && card(`Changes from version ${shown.version - 1}`, changeTable(changes));
    patch(
      view.root,
      heading(
        [
          `Contract version ${shown.version}`,
          shown.live ? pill("good", "Live") : pill("quiet", "Not live"),
        ],
        `Applied ${moment(shown.applied_at)} by ${shown.author}. ${remarks(shown)}`,
        target !== null &&
          h(
            "button",
            { onclick: view.act(() => rollBack(view, live, target)) },
            `Roll back to version ${target}`,
          ),
      ),
      h(
        "div.rows",
        shown.regressions.map((text) => notice("bad", text)),
        shown.warnings.map((text) => notice("warn", text)),
      ),
      h(
        "div.columns",
        h("div.rows", shown.live ? [words, changed] : [changed, words]),
        h(
          "div.rows",
          historyCard(view, history, shown, live),
          evidence(shown),
          measurements(shown),
        ),
      ),
    );
    return 5000;
  });
}

const differences = (old, fresh) => get("dashboard/differences", { old, new: fresh });

function remarks({ restores, forced, reason }) {
  return [restores !== null && `Restores version ${restores}.`, forced && "Forced in.", reason]
    .filter(Boolean)
    .join(" ");
}

function section([title, sentences]) {
  return h(
    "div.clause",
    h("h3", prose(title)),
    h(
      "ul",
      sentences.map((text) => h("li", prose(text))),
    ),
  );
}

const source = ({ text }) =>
  h("details.source", h("summary", "The document, in YAML"), h("pre", { tabindex: 0 }, text));

function changeTable(changes) {
  const row = (change) => {
    const [, path, before, after] = change.match(/^(.*?): ("(?:[^"\\]|\\.)*"|.*?) -> (.*)$/s);
    return { cells: [h("span.id", path), h("del", before), h("ins", after)] };
  };
  return table(["Setting", ["Before", "value"], ["After", "value"]], changes.map(row), {
    stack: true,
  });
}

async function rollBack(view, live, to) {
  const changes = await differences(live.version, to);
  if (!changes.length) return `Version ${to} says the same as the live one.`;
  ask({
    title: `Roll back to version ${to}?`,
    content: [
      h("p", `It is stored as version ${live.version + 1}, and takes effect within two seconds.`),
      changeTable(changes),
      field("Reason", h("input", { name: "reason", maxlength: 500, autocomplete: "off" })),
    ],
    confirm: "Roll back",
    async action({ reason }) {
      const { version } = await post(`${CONTRACT}/rollback`, {
        base_version: live.version,
        to,
        reason,
      });
      toast("good", `Version ${version} is live.`);
      location.hash = "#/contract";
      view.refresh();
    },
  });
}

function historyCard(view, history, shown, live) {
  const item = (one) =>
    h(
      "li",
      { "data-key": `version ${one.version}` },
      h(
        "a",
        {
          href: view.with({ version: String(one.version), after: view.query.after }),
          "aria-current": one.version === shown.version && "true",
        },
        h(
          "div.spread",
          h("b", `Version ${one.version}`),
          h(
            "span",
            one.regressions.length > 0 && pill("bad", "Regression"),
            one.version === live.version && pill("good", "Live"),
          ),
        ),
        h("small.muted", `${moment(one.applied_at)} by ${one.author}. ${remarks(one)}`),
      ),
    );
  const page = (label, after) => h("a.button", { href: view.with({ after }) }, label);
  return card(
    "History",
    h("ul.versions", history.data.map(item)),
    h(
      "div.controls",
      view.query.after && page("Newest", null),
      history.has_more && page("Older", history.data.at(-1).version),
    ),
  );
}

function evidence({ evidence: standing, report }) {
  const row = ({ name, relation, bound, live, candidate, passed }) => ({
    cells: [
      [name, h("small.muted", `${relation} ${bound}`)],
      live.toFixed(2),
      h("b", { class: !passed && "failed" }, candidate.toFixed(2), !passed && h("small", "fails")),
    ],
  });
  return card(
    "Evidence",
    h("div", pill(...EVIDENCE[standing])),
    report
      ? [
          h(
            "p.muted",
            `Run ${moment(report.created_at)} on ${report.engine}, beside version ${report.live_version}.`,
          ),
          table(
            [
              ["Check", "fine"],
              [`v${report.live_version}`, "number"],
              ["This", "number"],
            ],
            report.checks.map(row),
          ),
        ]
      : h(
          "p.muted",
          prose(
            "`slackwater contract validate FILE` tries a contract against its own bounds, and keeps the report.",
          ),
        ),
  );
}

function measurements(shown) {
  const earlier = shown.previous?.measured ?? {};
  const figures = [
    ["First token", "chat_ttft", latency],
    ["Per token", "chat_tpot", latency],
    ["Slowdown", "slowdown", times],
    ["Batch tokens/s", "batch_tokens_per_second", count],
  ];
  const comparison = ([backend, means]) => {
    const versions = [
      [shown.previous?.version, earlier[backend]],
      [shown.version, means],
    ].filter(([, found]) => found);
    const row = ([label, name, format]) => ({
      cells: [label, ...versions.map(([, found]) => format(found[name]))],
    });
    return table(
      [backend, ...versions.map(([version]) => [`v${version}`, "number"])],
      figures.map(row),
    );
  };
  const backends = Object.entries(shown.measured);
  return card(
    "On real traffic",
    backends.length
      ? backends.map(comparison)
      : h("p.muted", "Not enough batch work has run under this version yet."),
  );
}
