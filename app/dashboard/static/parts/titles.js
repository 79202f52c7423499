// A batch without a name goes by the name of its file.
import { get } from "../lib/api.js";

const MOST_AT_ONCE = 100;
const known = new Map();

export async function loadTitles(ids) {
  const wanted = ids.filter((id) => !known.has(id)).slice(0, MOST_AT_ONCE);
  if (!wanted.length) return;
  const found = await get("dashboard/titles", { ids: wanted.join(",") });
  for (const id of wanted) known.set(id, found[id]);
}

export const titleOf = (id) => known.get(id) ?? id;

window.addEventListener("keychange", () => known.clear());
