// The frame around the pages: who is looking, and which page the address names.
import { get, setKey } from "./lib/api.js";
import { h, patch } from "./lib/dom.js";
import { otherTheme, switchTheme } from "./lib/theme.js";
import { View } from "./lib/view.js";
import { empty } from "./lib/widgets.js";
import { batch } from "./pages/batch.js";
import { batches } from "./pages/batches.js";
import { contract } from "./pages/contract.js";
import { files } from "./pages/files.js";
import { overview } from "./pages/overview.js";
import { reference } from "./pages/reference.js";
import { report } from "./pages/report.js";
import { signIn } from "./pages/sign-in.js";
import { table } from "./pages/table.js";
import { tenantBatch, tenants } from "./pages/tenants.js";
import { acceptDrops } from "./parts/submission.js";

const PAGES = [
  { path: "/", title: "Overview", show: overview, needs: "operator" },
  { path: "/batches", title: "Batches", show: batches, showOne: batch, needs: "key" },
  { path: "/tables", title: "Table", showOne: table, needs: "key" },
  { path: "/files", title: "Files", show: files, needs: "key" },
  { path: "/tenants", title: "Tenants", show: tenants, showOne: tenantBatch, needs: "operator" },
  { path: "/contract", title: "Contract", show: contract, needs: "operator" },
  { path: "/report", title: "Report", show: report, needs: "key" },
  { path: "/api", title: "API", show: reference },
];
const RETRY_MS = 2000;

const root = document.getElementById("page");
let viewer, view;

function route() {
  if (viewer === undefined) return;
  const [, wanted, search] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  const path = wanted || "/";
  const query = Object.fromEntries(new URLSearchParams(search));
  if (path === "/" && viewer && !viewer.operator) return location.replace("#/batches");
  if (view?.path === path && !view.refused) return view.moveTo(query);
  if (view) root.focus({ preventScroll: true });
  leave();
  view = new View(root, viewer, path, query);

  const [, first, id] = path.split("/");
  const page = PAGES.find((one) => one.path === `/${first}` && (id ? one.showOne : one.show));
  drawNavigation(page);
  if (!page) return view.refuse("Not found", "The dashboard has no page at this address.");
  view.title = page.title;
  if (page.needs && !viewer) signIn(view);
  else if (mayNotSee(page)) view.refuse("For operators", "This page needs an operator's key.");
  else if (id) page.showOne(view, id);
  else page.show(view);
}

const mayNotSee = (page) => page.needs === "operator" && viewer && !viewer.operator;

function leave() {
  view?.end();
  view = undefined;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  root.replaceChildren();
  scrollTo(0, 0);
}

function drawNavigation(current) {
  const link = (page) =>
    h("a", { href: `#${page.path}`, "aria-current": page === current && "page" }, page.title);
  const listed = PAGES.filter((page) => page.show && !mayNotSee(page));
  patch(document.getElementById("pages"), listed.map(link));
}

function drawAccount() {
  const signOut = () => {
    setKey(null);
    identify();
  };
  const label = `Switch to the ${otherTheme()} theme`;
  patch(
    document.getElementById("account"),
    viewer?.has_key && [
      h("span.who.muted", `${viewer.name} · ${viewer.tenant}`),
      h("button.plain", { onclick: signOut }, "Sign out"),
    ],
    h("button.plain.theme", { onclick: switchTheme, "aria-label": label, title: label }),
  );
}

async function identify() {
  leave();
  viewer = undefined;
  try {
    viewer = await get("dashboard/viewer");
  } catch (error) {
    const cause = h("p", `${error.message} Trying again…`);
    root.replaceChildren(h("div.card", empty("The dashboard cannot start", cause)));
    return setTimeout(identify, RETRY_MS);
  }
  drawAccount();
  route();
}

/** The first click may have put another button, or a dialog, under the pointer. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button, a.button")) return;
  event.preventDefault();
  event.stopPropagation();
}

document.addEventListener("click", ignoreSecondClick, { capture: true });
document.getElementById("skip").onclick = () => root.focus();
window.addEventListener("hashchange", route);
window.addEventListener("keychange", identify);
window.addEventListener("themechange", drawAccount);
acceptDrops(() => viewer);
identify();
