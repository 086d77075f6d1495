// Each picture is asked for once the last has come, so a slow link skips frames and never falls behind.
const PICTURE_MS = 40;
const STATE_MS = 250;
const PATIENCE_MS = 3000;
const LEAST_DRAG = 6; // in screen pixels; anything less is a click
const STATES = { waiting: "Waiting", live: "Live", stalled: "No new frames", offline: "Offline", ended: "Ended" };
const HINTS = {
  first: "Drag a box around a thing to follow it. Until then, the tint shows only what stands out.",
  more: "Drag a box around a thing to follow it too.",
};

const token = location.search.match(/[?&]token=([^&]*)/)?.[1];
const element = (id) => document.getElementById(id);
const clone = (id) => element(id).content.firstElementChild.cloneNode(true);
const sleep = (ms) => new Promise((done) => setTimeout(done, ms));
const verdict = ({ present, score }) => `${present ? "Present" : "Absent"} ${score.toFixed(2)}`;

let run = null;
let views = [];
const rows = new Map();

async function call(method, path, body) {
  const response = await fetch(path, {
    method,
    headers: token ? { Authorization: `Bearer ${decodeURIComponent(token)}` } : {},
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(method === "GET" ? PATIENCE_MS : 10 * PATIENCE_MS),
  });
  if (!response.ok) throw Object.assign(new Error((await response.json()).error), { status: response.status });
  return response;
}

function say(text, isError = false) {
  element("message").textContent = text;
  element("message").classList.toggle("error", isError);
}

/** Make a change, and show why if it is refused. It gives the response, or null. */
async function steer(method, path, body) {
  say("");
  try {
    return await call(method, path, body);
  } catch (error) {
    say(error.status ? error.message : "The run did not answer.", true);
    return null;
  }
}

/** One source: its picture, its state, and the box that is being drawn on it. */
class View {
  state = "waiting";
  picture = null;
  drag = null;

  constructor(index) {
    this.index = index;
    this.figure = clone("view");
    this.canvas = this.figure.querySelector("canvas");
    this.canvas.onpointerdown = (event) => this.startDrag(event);
    this.canvas.onpointermove = (event) => this.moveDrag(event);
    this.canvas.onpointerup = (event) => this.endDrag(event);
    this.canvas.onpointercancel = () => this.cancelDrag();
  }

  showState(source, result) {
    this.state = source.state;
    this.figure.classList.toggle("stale", source.state !== "live");
    this.figure.querySelector(".state").textContent = STATES[source.state] ?? "Unknown";
    this.figure.querySelector(".verdict").textContent = source.error ?? (result ? verdict(result) : "");
    if (source.label) this.figure.querySelector(".source").textContent = source.label;
  }

  async showPictures() {
    while (views.includes(this)) {
      const pause = new Promise((done) => setTimeout((this.wake = done), PICTURE_MS));
      const wanted = this.state === "live" || (!this.picture && this.state !== "waiting");
      if (wanted && !this.drag && !document.hidden) await this.fetchPicture().catch(() => sleep(STATE_MS));
      await pause;
    }
  }

  async fetchPicture() {
    const response = await call("GET", `view/${this.index}.jpg?after=${this.picture?.key ?? ""}`);
    if (response.status === 204) return;
    const bitmap = await createImageBitmap(await response.blob()); // whole, or the last picture stays
    if (this.drag) return bitmap.close();
    this.picture?.bitmap.close();
    this.picture = { bitmap, key: response.headers.get("X-Picture") };
    Object.assign(this.canvas.dataset, { picture: this.picture.key, objects: response.headers.get("X-Objects") });
    this.draw();
  }

  draw() {
    const { canvas, picture } = this;
    const { width, height } = picture.bitmap;
    if (canvas.width !== width || canvas.height !== height) {
      Object.assign(canvas, { width, height });
      canvas.style.setProperty("--aspect", width / height);
    }
    const context = canvas.getContext("2d");
    context.drawImage(picture.bitmap, 0, 0);
    if (!this.drag) return;
    const box = this.box().map((share, index) => share * (index % 2 ? height : width));
    for (const [colour, thickness] of [["black", 4], ["white", 2]]) {
      Object.assign(context, { strokeStyle: colour, lineWidth: (thickness * width) / canvas.clientWidth });
      context.strokeRect(...box);
    }
  }

  place(event) {
    const { left, top, width, height } = this.canvas.getBoundingClientRect();
    return [(event.clientX - left) / width, (event.clientY - top) / height].map((x) => Math.min(1, Math.max(0, x)));
  }

  /** x, y, width and height, as shares of the picture. */
  box() {
    const [[x1, y1], [x2, y2]] = [this.drag.start, this.drag.end];
    return [Math.min(x1, x2), Math.min(y1, y2), Math.abs(x2 - x1), Math.abs(y2 - y1)];
  }

  /** The picture stands still while the box is drawn, and the run keeps that frame. */
  startDrag(event) {
    if (this.drag || event.button !== 0 || !this.picture || this.state !== "live") return;
    this.canvas.setPointerCapture(event.pointerId);
    const [picture, start] = [this.picture.key, this.place(event)];
    this.drag = { pointer: event.pointerId, picture, start, end: start, held: steer("POST", "hold", { picture }) };
  }

  moveDrag(event) {
    if (this.drag?.pointer !== event.pointerId) return;
    this.drag.end = this.place(event);
    this.draw();
  }

  async endDrag(event) {
    if (this.drag?.pointer !== event.pointerId) return;
    this.moveDrag(event);
    const [drag, box] = [this.drag, this.box()];
    if (Math.min(box[2] * this.canvas.clientWidth, box[3] * this.canvas.clientHeight) < LEAST_DRAG) {
      this.cancelDrag();
      return say("Hold and drag, to draw a box around the whole thing.");
    }
    drag.pointer = null;
    await drag.held;
    await steer("POST", "follow", { picture: drag.picture, box });
    this.drag = null;
    this.wake();
  }

  cancelDrag() {
    if (!this.drag || this.drag.pointer === null) return;
    const { picture, held } = this.drag;
    held.then(() => call("DELETE", "hold", { picture })).catch(() => {}); // the run drops it by itself in time
    this.drag = null;
    this.draw();
  }
}

function makeRow({ id, view, colour }) {
  const row = clone("object");
  const input = row.querySelector("input");
  let renamed = null;
  row.querySelector("i").style.background = colour;
  row.classList.toggle("searched", view === null);
  input.readOnly = view === null;
  input.onkeydown = ({ key }) => key === "Enter" && input.blur();
  input.onchange = async () => {
    row.dataset.renaming = "yes";
    renamed = steer("PATCH", `follow/${id}`, { name: input.value });
    await renamed;
    delete row.dataset.renaming;
  };
  row.querySelector(".remove").onclick = () => steer("DELETE", `follow/${id}`);
  row.querySelector(".keep").onclick = async () => {
    await renamed;
    const response = await steer("POST", `follow/${id}/keep`);
    if (response) say(`Kept. Later runs find it with ${(await response.json()).option}`);
  };
  return row;
}

function showObjects(objects) {
  for (const [id, row] of rows) {
    if (objects.some((object) => object.id === id)) continue;
    row.remove();
    rows.delete(id);
  }
  for (const object of objects) {
    if (!rows.has(object.id)) rows.set(object.id, element("objects").appendChild(makeRow(object)));
    const row = rows.get(object.id);
    const input = row.querySelector("input");
    if (document.activeElement !== input && !row.dataset.renaming) input.value = object.name;
    row.querySelector(".verdict").textContent = object.present === null ? "Unknown" : verdict(object);
  }
  element("hint").textContent = objects.length ? HINTS.more : HINTS.first;
  element("hint").classList.toggle("first", !objects.length);
}

/** Nothing of the last run stays on the page. */
function startRun(state) {
  run = state.run;
  views = state.sources.map((_, index) => new View(index));
  element("views").replaceChildren(...views.map((view) => view.figure));
  for (const view of views) view.showPictures();
  showObjects([]);
  say("");
  element("engine").textContent = state.engine;
  const query = `?run=${run}` + (token ? `&token=${token}` : "");
  const images = state.references.map((name, index) =>
    Object.assign(new Image(), { src: `reference/${index}.jpg${query}`, alt: name, title: name }),
  );
  element("references").replaceChildren(...images);
  element("reference-list").hidden = !images.length;
}

function showFigures(figures) {
  for (const id of ["fps", "p50_ms", "p99_ms"]) element(id).textContent = figures?.[id].toFixed(1) ?? "–";
  for (const id of ["frames", "dropped", "reconnections"]) element(id).textContent = figures?.[id].toLocaleString() ?? "–";
}

function show(state) {
  if (state.run !== run) startRun(state);
  const missing = state.sources.filter((source) => ["waiting", "offline"].includes(source.state));
  element("alert").textContent = missing.length ? `Waiting for ${missing.map(({ label }) => label).join(", ")}` : "";
  views.forEach((view, index) => view.showState(state.sources[index], state.views[index]));
  showObjects(state.objects);
  showFigures(state.figures);
}

function showSilence(error) {
  element("alert").textContent =
    error.status === 401
      ? "This run has another token. Open the address that it printed."
      : "The run has ended, or does not answer.";
  for (const view of views) view.showState({ state: "unknown" });
  for (const row of rows.values()) row.querySelector(".verdict").textContent = "Unknown";
  showFigures(null);
}

addEventListener("keydown", ({ key }) => key === "Escape" && views.forEach((view) => view.cancelDrag()));

for (;;) {
  try {
    if (!document.hidden) show(await (await call("GET", "state.json")).json());
  } catch (error) {
    showSilence(error);
  }
  await sleep(STATE_MS);
}
