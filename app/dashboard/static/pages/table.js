// An uploaded table: say what to ask of each row, try it on a few, and run it on all.
import { get, once, post, whenFree } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { plural, sentence } from "../lib/format.js";
import { lastAddress, remembered } from "../lib/view.js";
import { card, heading, notice, prose, table as grid } from "../lib/widgets.js";
import { hasEnded, isActive, statusPill } from "../parts/batch-state.js";
import { Question, options } from "../parts/question.js";
import { loadSamples, sampleList } from "../parts/samples.js";
import { askToStart } from "../parts/start.js";

const TRIAL_ROWS = 5;
const OPTIONS = { validate_answers: true };

export function table(view, id) {
  const drafts = remembered("tables");
  /** It has the `sheet`, the `encoding`, the `question`, and the `trial` with what that asked. */
  const draft = drafts.get(id) ?? {};
  const save = (changes) => drafts.set(id, Object.assign(draft, changes));
  const question = new Question(draft.question ?? {});
  const wanted = () => ({ file_id: id, sheet: draft.sheet, encoding: draft.encoding, ...question.value });
  const convert = (first) => whenFree(() => post("dashboard/table", { ...wanted(), first }));
  const isTrialCurrent = () => draft.trial?.asked === JSON.stringify(wanted());
  let preview, trial, samples;

  async function tryRows() {
    const asked = JSON.stringify(wanted());
    const { file_id, metadata } = await convert(TRIAL_ROWS);
    // A short window is an early deadline, which puts it ahead of its tenant's long batches.
    const body = { input_file_id: file_id, metadata, completion_window: "1h", slackwater: OPTIONS };
    const batch = await post("v1/batches", body, once());
    await dropTrial();
    save({ trial: { id: batch.id, asked } });
    trialCard.replaceChildren(card("Trial", h("p.muted", "Starting…")));
    trialCard.scrollIntoView({ block: "nearest" });
  }

  /** It may have ended just now, which is as good. */
  const dropTrial = () =>
    trial && isActive(trial) && post(`v1/batches/${trial.id}/cancel`).catch(() => {});

  async function runAll() {
    // A fault in the prompt is said beside the prompt, and before any dialog.
    await whenFree(() => post("dashboard/table/check", wanted()));
    const subject = h("p", h("b", preview.filename), h("span.muted", ` ${plural(preview.row_count, "row")}`));
    await askToStart(view.viewer, subject, async () => {
      await dropTrial();
      // The answers that the user has judged stay as they are.
      const keeps = trial?.status === "completed" && trial.request_counts.completed && isTrialCurrent();
      return { ...(await convert()), options: { ...OPTIONS, reuse_from: keeps ? trial.id : null } };
    });
  }

  const [top, trialCard, problem] = [h("div.rows"), h("div"), h("div", { role: "alert" })];
  const [tryButton, runButton] = [h("button"), h("button.primary")];
  const keep = () => {
    save({ question: question.value });
    if (trial) view.refresh();
  };
  async function onsubmit(event) {
    event.preventDefault();
    patch(problem);
    tryButton.disabled = runButton.disabled = true;
    await (event.submitter === runButton ? runAll() : tryRows()).catch((error) =>
      patch(problem, notice("bad", prose(error.message))),
    );
    tryButton.disabled = runButton.disabled = false;
    view.refresh();
  }
  const form = h(
    "form.card.question",
    { hidden: true, "aria-label": "Question", onsubmit, oninput: keep, onclick: keep },
    h("h2", "What to ask of each row"),
    question.elements,
    problem,
    h("div.controls", tryButton, runButton),
  );
  view.root.append(top, h("div.beside", form, trialCard));
  patch(top, h("p.muted", "Reading the table…"));

  function choice(label, name, labels) {
    const onchange = (event) => {
      save({ [name]: event.target.value });
      preview = undefined;
      form.hidden = true;
      view.refresh();
    };
    return h("label.check", label, h("select", { onchange }, options(labels, draft[name] ?? preview[name])));
  }

  function drawTable({ filename, sheets, encodings, columns, rows, row_count: size, problem: fault }, models) {
    view.title = filename;
    const names = Object.fromEntries(sheets.map((name) => [name, name]));
    top.replaceChildren(
      h("a.back", { href: lastAddress("/batches") }, "Batches"),
      heading(
        filename,
        !fault && `${plural(size, "row")} and ${plural(columns.length, "column")}`,
        sheets.length > 1 && choice("Sheet", "sheet", names),
        !/\.xlsx$/i.test(filename) && choice("Encoding", "encoding", encodings),
      ),
      fault
        ? notice("bad", prose(fault.replace(/ \(\w+= or --\w+\)/, " above")))
        : h(
            "section.card.flush.preview",
            { "aria-label": "First rows" },
            grid(columns.slice(0, rows[0].length), rows.map((cells) => ({ cells }))),
          ),
    );
    form.hidden = Boolean(fault);
    question.offer(columns, models);
    tryButton.textContent = `Try ${plural(Math.min(TRIAL_ROWS, size), "row")}`;
    runButton.textContent = size === 1 ? "Run it" : `Run all ${plural(size, "row")}`;
  }

  async function load() {
    if (!preview) {
      const { sheet, encoding } = draft;
      const [found, viewer] = await Promise.all([
        whenFree(() => post("dashboard/table/preview", { file_id: id, sheet, encoding })),
        get("dashboard/viewer"),
      ]);
      if (view.signal.aborted || sheet !== draft.sheet || encoding !== draft.encoding) return;
      save({ sheet: found.sheet });
      drawTable((preview = found), viewer.models);
    }
    if (!draft.trial) return;
    const earlier = trial?.id === draft.trial.id ? samples : [];
    try {
      const found = await get(`v1/batches/${draft.trial.id}`);
      [trial, samples] = [found, await loadSamples(found, earlier)];
    } catch (error) {
      // The trial may have been deleted.
      if (error.status !== 404) throw error;
      save({ trial: (trial = undefined) });
    }
  }

  view.keepFresh(load, () => {
    const hint = "Try a few rows, to judge the answers before you run them all.";
    const content = trial ? trialContent(trial, samples, isTrialCurrent()) : h("p.muted", hint);
    patch(trialCard, !form.hidden && card("Trial", content));
    return trial && !hasEnded(trial) ? 700 : Infinity;
  });
}

function trialContent(trial, samples, isCurrent) {
  const { waiting } = trial.slackwater;
  return [
    h("div.controls", statusPill(trial), waiting && h("span.muted", prose(sentence(waiting.message)))),
    !isCurrent && notice("warn", "The question has changed since this trial."),
    trial.errors && notice("bad", prose(trial.errors.data[0].message)),
    samples.length > 0 && sampleList(samples),
  ];
}
