// The page is whole without this script, which only filters it and merges the groups.
const element = (id) => document.getElementById(id);
const sections = [...document.querySelectorAll("section")];
const cards = [...document.querySelectorAll("figure")].map((figure) => ({
  figure,
  grid: figure.parentElement,
  rank: Number(figure.dataset.rank),
  text: figure.querySelector("figcaption").textContent.toLowerCase(),
}));

function filter() {
  const state = element("state").value;
  const search = element("search").value.toLowerCase();
  for (const { figure, text } of cards) {
    figure.hidden = !text.includes(search) || (state !== "" && figure.className !== state);
  }
  for (const section of sections) section.hidden = !section.querySelector("figure:not([hidden])");
  element("count").textContent = `${cards.filter(({ figure }) => !figure.hidden).length} of ${cards.length} pictures`;
}

function arrange() {
  const together = element("order").value === "together";
  element("together").hidden = !together;
  const ordered = together ? [...cards].sort((a, b) => a.rank - b.rank) : cards;
  for (const { figure, grid } of ordered) (together ? element("together") : grid).append(figure);
  filter();
  window.scrollTo(0, 0);
}

element("order").addEventListener("change", arrange);
element("state").addEventListener("change", filter);
element("search").addEventListener("input", filter);
filter();
