// Every tenant's batches, for an operator. The routes give no prompt and no result.
import { get } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { moment } from "../lib/format.js";
import { lastAddress } from "../lib/view.js";
import { card, empty, facts, heading } from "../lib/widgets.js";
import { cancelButton, pauseButton } from "../parts/batch-actions.js";
import { hasEnded, isActive, statusPill } from "../parts/batch-state.js";
import { progress } from "../parts/progress.js";
import { loadSuspects, suspectsCard } from "../parts/suspects.js";
import { loadTitles, titleOf } from "../parts/titles.js";
import { batchList } from "./batches.js";

const ROUTE = "slackwater/v1/tenants/batches";

export function tenants(view) {
  batchList(view, {
    title: "Every tenant's batches",
    subtitle: "Prompts and results are not shown. What you do here goes into the audit log.",
    route: ROUTE,
    findBy: "name, tenant or id",
    none: () => empty("No batches yet"),
  });
}

export function tenantBatch(view, id) {
  const path = `${ROUTE}/${encodeURIComponent(id)}`;
  async function load() {
    const batch = await get(path);
    await loadTitles([batch.id]);
    return [batch, await loadSuspects(view, batch)];
  }

  view.keepFresh(load, ([batch, suspects]) => {
    const { models, queue_class: queueClass, paused_by: pausers } = batch.slackwater;
    view.title = titleOf(batch.id);
    const details = facts(
      ["Tenant", batch.tenant],
      ["Id", h("span.id", batch.id)],
      ["Class", queueClass],
      ["Model", models.join(", ")],
      ["Endpoint", batch.endpoint],
      ["Created", moment(batch.created_at)],
      ["Window ends", isActive(batch) && moment(batch.expires_at)],
    );
    patch(
      view.root,
      h("a.back", { href: lastAddress("/tenants") }, "Tenants"),
      heading(
        [h("span", titleOf(batch.id)), statusPill(batch)],
        null,
        isActive(batch) && [
          pauseButton(view, path, pausers.includes("operator")),
          cancelButton(view, path),
        ],
      ),
      h(
        "div.columns",
        h("div.rows", progress(batch), suspects && suspectsCard(view, suspects)),
        card("Details", details),
      ),
    );
    return hasEnded(batch) ? Infinity : 1000;
  });
}
