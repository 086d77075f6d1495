// Each picture is asked for once the last has come, so a slow link skips frames and never falls behind.
const PAUSE_MS = 60;
const RETRY_MS = 1000;
const element = (id) => document.getElementById(id);
let shownReferences = null;

function showReferences(names) {
  if (shownReferences === JSON.stringify(names)) return;
  shownReferences = JSON.stringify(names);
  const images = names.map((name, index) =>
    Object.assign(new Image(), { src: `reference/${index}.jpg`, alt: name, title: name }),
  );
  element("references").replaceChildren(...images);
  if (!names.length) element("references").textContent = "None: the stream's own frames are the group.";
}

async function showView(view, result, offline) {
  let figure = element(`view-${view}`);
  if (!figure) {
    figure = element("view").content.firstElementChild.cloneNode(true);
    figure.id = `view-${view}`;
    figure.style.order = view;
    element("views").append(figure);
  }
  figure.classList.toggle("present", result.present);
  figure.classList.toggle("stale", offline.includes(result.source));
  figure.querySelector("b").textContent = result.present ? "Present" : "Absent";
  figure.querySelector(".measures").textContent =
    `score ${result.score.toFixed(2)}, area ${(100 * result.area).toFixed(1)}%`;
  figure.querySelector(".source").textContent = result.source;
  const image = figure.querySelector("img");
  const address = `view/${view}.jpg?frame=${result.frame}`;
  if (image.getAttribute("src") !== address) {
    await new Promise((done) => Object.assign(image, { onload: done, onerror: done, src: address }));
  }
}

async function refresh() {
  const { engine, figures, views, references } = await (await fetch("state.json")).json();
  element("engine").textContent = engine;
  element("alert").textContent = figures.offline.length ? `Waiting for ${figures.offline.join(", ")}` : "";
  for (const id of ["fps", "p50_ms", "p99_ms"]) element(id).textContent = figures[id].toFixed(1);
  for (const id of ["frames", "dropped", "reconnections"]) element(id).textContent = figures[id].toLocaleString();
  showReferences(references);
  await Promise.all(Object.entries(views).map(([view, result]) => showView(view, result, figures.offline)));
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
    setTimeout(poll, PAUSE_MS);
  } catch {
    element("alert").textContent = "The run has ended, or cannot be reached.";
    for (const figure of element("views").children) figure.classList.add("stale");
    setTimeout(poll, RETRY_MS);
  }
}

poll();
