// Labels, ids and file names are untrusted. They reach the document only through textContent and value.

const UPLOAD_BATCH_SIZE = 8;
const MAX_UPLOAD_BATCH_BYTES = 32 << 20;
const MAX_CLASSES_LISTED = 200;

const getElement = (id) => document.getElementById(id);
const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const photoCards = [];
let errorCards = [];
const keptLabels = new Map();
let classLabels = new Set();

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function showError(error) {
  Object.assign(getElement("error-message"), { textContent: error?.message ?? "", hidden: !error });
}

async function promptForToken() {
  const dialog = getElement("token-dialog");
  const input = getElement("token-input");
  input.value = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  sessionStorage.setItem("token", input.value);
}

/** Send a GET request, or a POST request if `fields` maps form field names to arrays of values. */
async function requestJson(path, fields) {
  const options = { headers: { Authorization: `Bearer ${sessionStorage.getItem("token") ?? ""}` } };
  if (fields) {
    Object.assign(options, { method: "POST", body: new FormData() });
    for (const [name, values] of Object.entries(fields)) {
      for (const value of values) options.body.append(name, value);
    }
  }
  const response = await fetch(path, options);
  if (response.status === 401) {
    await promptForToken();
    return requestJson(path, fields);
  }
  const body = await response.json().catch(() => ({ detail: response.statusText }));
  if (!response.ok) throw Object.assign(new Error(body.detail), { status: response.status });
  return body;
}

/** Upload the `file` of each item in batches, and yield [item, result, error] for each. */
async function* uploadFiles(path, resultKey, items) {
  const queue = [...items];
  while (queue.length) {
    let byteCount = 0;
    const fitting = queue.slice(0, UPLOAD_BATCH_SIZE).filter(({ file }) => (byteCount += file.size) <= MAX_UPLOAD_BATCH_BYTES);
    const batch = queue.splice(0, Math.max(1, fitting.length));
    try {
      const body = await requestJson(path, { images: batch.map(({ file }) => file) });
      yield* batch.map((item, index) => [item, body[resultKey][index]]);
    } catch (error) {
      // One invalid file fails its whole request, so each is retried alone.
      for (const item of batch) {
        if (batch.length > 1) yield* uploadFiles(path, resultKey, [item]);
        else yield [item, null, error];
      }
    }
  }
}

/** One photo or stored example, with the labels that it can be given. */
class Card {
  id = null;
  file = null;
  choices = [];
  isStored = false;

  /** `saveLabel(card, label)` stores a label and returns the text for the badge. */
  constructor(caption, saveLabel) {
    this.saveLabel = saveLabel;
    this.element = cloneTemplate("card-template");
    this.input = this.element.querySelector("input");
    Object.assign(this.element.querySelector("figcaption"), { textContent: caption, title: caption });
    this.element.addEventListener("keydown", (event) => this.handleKey(event));
    this.element.querySelector(".forget").addEventListener("click", () => this.forgetExample());
    this.element.querySelector("form").addEventListener("submit", (event) => {
      event.preventDefault();
      this.chooseLabel(this.input.value.trim());
    });
  }

  get state() {
    return this.element.dataset.state;
  }

  setState(state, badgeText = "", error = null) {
    this.element.dataset.state = state;
    this.element.querySelector(".badge").textContent = badgeText;
    this.element.querySelector(".card-error").textContent = error?.message ?? "";
    this.element.querySelector(".forget").hidden = !this.isStored;
  }

  setFile(file) {
    this.file = file;
    const image = this.element.querySelector("img");
    image.addEventListener("load", () => (image.hidden = false));
    image.src = URL.createObjectURL(file);
  }

  setChoices(choices) {
    this.choices = choices;
    const buttons = choices.map(({ label, probability, note }, index) => {
      const button = cloneTemplate("choice-template");
      const [key, name, detail] = button.children;
      key.textContent = index + 1;
      name.textContent = button.title = label;
      detail.textContent = note ?? `${Math.round(100 * probability)}%`;
      button.style.setProperty("--probability", `${100 * (probability ?? 0)}%`);
      button.addEventListener("click", () => this.chooseLabel(label));
      return button;
    });
    this.element.querySelector(".choices").replaceChildren(...buttons);
  }

  handleKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target !== this.element) {
      if (event.key === "Escape") this.element.focus();
      return;
    }
    const choice = this.choices[event.key === "Enter" ? 0 : event.key - 1];
    if (event.key === "ArrowLeft") this.element.previousElementSibling?.focus();
    else if (event.key === "ArrowRight") this.element.nextElementSibling?.focus();
    else if (event.repeat) return; // A key that is held down must not label the following cards.
    else if (event.key.toLowerCase() === "n" || (event.key === "Enter" && this.state === "unknown")) this.input.focus();
    else if (event.key === "Delete") this.forgetExample();
    else if (choice && !(event.key === "Enter" && this.state === "done")) this.chooseLabel(choice.label);
    else return;
    event.preventDefault();
  }

  chooseLabel(label) {
    if (!label || this.state === "pending") return;
    this.input.value = "";
    this.runUpdate(async () => {
      const badgeText = await this.saveLabel(this, label);
      this.isStored = true;
      this.element.querySelectorAll(".choice").forEach((button) => (button.ariaPressed = button.title === label));
      return badgeText;
    });
  }

  forgetExample() {
    if (!this.isStored || this.state === "pending") return;
    this.runUpdate(async () => {
      await requestJson("forget", { ids: [this.id] });
      this.isStored = false;
      return "Forgotten";
    });
  }

  async runUpdate(update) {
    this.setState("pending", "Saving…");
    (this.element.nextElementSibling ?? this.element).focus();
    try {
      this.setState("done", await update());
    } catch (error) {
      this.setState("failed", "Not saved", error);
    }
    await refreshClasses();
  }
}

async function learnPhoto(card, label) {
  [card.id] = (await requestJson("learn", { images: [card.file], labels: [label] })).ids;
  return `Learned: ${label}`;
}

async function relabelExample(card, label) {
  if (card.isStored && label === card.storedLabel) {
    keptLabels.set(card.id, label);
    return `Kept: ${label}`;
  }
  await requestJson("relabel", { ids: [card.id], labels: [label] });
  card.storedLabel = label;
  return `Relabeled: ${label}`;
}

async function predictCards(cards) {
  for (const card of cards) card.setState("pending", "Predicting…");
  for await (const [card, prediction, error] of uploadFiles("predict", "predictions", cards)) {
    if (error) {
      card.setState("failed", "Failed", error);
      continue;
    }
    card.setChoices(prediction.top);
    card.setState(...(prediction.unknown ? ["unknown", "Unknown"] : ["ready"]));
  }
}

async function addPhotos(files) {
  const cards = files.map((file) => {
    const card = new Card(file.name, learnPhoto);
    card.setFile(file);
    return card;
  });
  photoCards.push(...cards);
  getElement("photo-cards").append(...cards.map((card) => card.element));
  cards[0]?.element.focus();
  await predictCards(cards);
}

async function refreshClasses() {
  try {
    const { name, classes } = await requestJson("classes");
    const exampleCount = classes.reduce((sum, entry) => sum + entry.example_count, 0);
    getElement("model-name").textContent = name;
    getElement("class-summary").textContent = formatCount(exampleCount, "example");
    getElement("class-names").replaceChildren(...classes.map(({ label }) => createElement("option", { value: label })));
    const rows = classes.slice(-MAX_CLASSES_LISTED).reverse().map(({ label, example_count }) =>
      createElement("li", {}, createElement("bdi", {}, label), createElement("span", { className: "muted" }, example_count)),
    );
    getElement("class-list").replaceChildren(...rows);
    showError(null);

    const previousLabels = classLabels;
    classLabels = new Set(classes.map(({ label }) => label));
    if (classLabels.symmetricDifference(previousLabels).size) {
      await predictCards(photoCards.filter((card) => ["ready", "unknown"].includes(card.state)));
    }
  } catch (error) {
    showError(error);
  }
}

async function loadLabelErrors() {
  getElement("error-summary").textContent = "Checking the labels…";
  const { label_errors: rows } = await requestJson("label-errors");
  errorCards = rows.filter((row) => keptLabels.get(row.id) !== row.label).map((row) => {
    const card = new Card(row.file_name ?? row.id, relabelExample);
    Object.assign(card, { id: row.id, fileName: row.file_name, storedLabel: row.label, isStored: true });
    card.setChoices([{ label: row.suggested_label, note: "suggested" }, { label: row.label, note: "keep" }]);
    card.setState("ready", `Stored as ${row.label}`);
    return card;
  });
  getElement("error-summary").textContent = formatCount(errorCards.length, "suspected label error");
  getElement("error-cards").replaceChildren(...errorCards.map((card) => card.element));
  errorCards[0]?.element.focus();
  await matchPhotos(photoCards.map((card) => card.file));
}

/** Show the photos of suspected errors. The server matches `files` to examples by their content. */
async function matchPhotos(files) {
  const unmatchedCards = new Map(errorCards.filter((card) => !card.file).map((card) => [card.id, card]));
  if (!unmatchedCards.size) return;
  const expectedNames = new Set(errorCards.map((card) => card.fileName));
  const items = files.map((file) => ({ file }));
  items.sort((first, second) => expectedNames.has(second.file.name) - expectedNames.has(first.file.name));
  for await (const [{ file }, ids] of uploadFiles("find", "ids", items)) {
    for (const id of ids ?? []) {
      unmatchedCards.get(id)?.setFile(file);
      unmatchedCards.delete(id);
    }
    if (!unmatchedCards.size) break;
  }
}

function showView(selectedName) {
  for (const name of ["photos", "errors"]) {
    getElement(`${name}-view`).hidden = name !== selectedName;
    getElement(`${name}-tab`).ariaPressed = name === selectedName;
  }
  if (selectedName === "errors") loadLabelErrors().catch(showError);
}

function receiveFiles(files) {
  (getElement("errors-view").hidden ? addPhotos : matchPhotos)([...files]).catch(showError);
}

getElement("photos-tab").addEventListener("click", () => showView("photos"));
getElement("errors-tab").addEventListener("click", () => showView("errors"));
for (const input of document.querySelectorAll("input[type=file]")) {
  input.addEventListener("change", () => {
    receiveFiles(input.files);
    input.value = "";
  });
}
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") receiveFiles(event.dataTransfer.files);
  });
}
await refreshClasses();
