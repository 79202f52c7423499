// What an operator does about a batch that is held because it may crash an engine.
import { get, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { ask, button, card, table } from "../lib/widgets.js";

const SUSPECTS = "slackwater/v1/suspects";

/** Undefined unless the batch is held and the viewer may decide. */
export async function loadSuspects(view, batch) {
  if (!view.viewer.operator || batch.slackwater.waiting?.code !== "crash_hold") return;
  return (await get(SUSPECTS)).data.find((one) => one.batch_id === batch.id && one.held);
}

export function suspectsCard(view, { batch_id: id, accused }) {
  const decide = (action, label, consequence) =>
    button(label, () =>
      ask({
        title: `${label}?`,
        content: h("p", consequence),
        confirm: label,
        danger: true,
        action: () => post(`${SUSPECTS}/${id}/${action}`).then(() => view.refresh()),
      }),
    );
  const row = ({ index, custom_id: name, backend, crashes }) => ({
    cells: [count(index), h("span.id", name), backend ?? "removed", count(crashes)],
  });
  return card(
    "Requests that were open at the crashes",
    table([["Index", "number tight"], "Id", "Backend", ["Crashes", "number"]], accused.map(row)),
    h(
      "div.controls",
      decide("fail", "Fail these requests", "They go to the error file, and the rest goes on."),
      decide("release", "Run them again", "They run one at a time, and may crash the engine again."),
    ),
  );
}
