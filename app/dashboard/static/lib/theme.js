const SAVED = "slackwater.theme";
const system = matchMedia("(prefers-color-scheme: dark)");
const usual = () => (system.matches ? "dark" : "light");

export const theme = () => localStorage.getItem(SAVED) ?? usual();
export const otherTheme = () => (theme() === "dark" ? "light" : "dark");

/** Choosing what the system has goes back to following the system. */
export function switchTheme() {
  if (otherTheme() === usual()) localStorage.removeItem(SAVED);
  else localStorage.setItem(SAVED, otherTheme());
  apply();
}

function apply() {
  document.documentElement.dataset.theme = theme();
  // Swagger UI's stylesheet goes by this class.
  document.documentElement.classList.toggle("dark-mode", theme() === "dark");
  window.dispatchEvent(new Event("themechange"));
}

system.addEventListener("change", apply);
apply();
