// Names come from the user's files, so they only ever go into the page as text.
const $ = (id) => document.getElementById(id);
const element = (tag, properties, ...children) => {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
};

let token = sessionStorage.getItem("token") ?? "";
let about = {};
let latest = 0;
const pictures = [];

const ask = (url, options) => fetch(url, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });

function say(text, isError = false) {
  $("status").textContent = text;
  $("status").className = isError ? "error" : "";
}

function paint(image, blob) {
  pictures.push((image.src = URL.createObjectURL(blob)));
}

async function connect() {
  about = await ask("health").then((response) => response.json()).catch(() => ({}));
  $("login").hidden = Boolean(about.model);
  $("pick").hidden = !about.model;
  if (!about.model) return say(token ? "That token was not accepted." : "", true);
  sessionStorage.setItem("token", token);
  const counts = [[about.images, "images"], [about.classes, "classes"]].filter(([count]) => count);
  $("about").textContent = counts.map(([count, noun]) => `${count.toLocaleString()} ${noun}`).join(", ");
  say("");
}

function tile({ path, score, label, thumbnail }) {
  const image = element("img", { alt: path });
  // An img cannot send the token, so the thumbnail is fetched.
  ask(thumbnail).then(async (response) => response.ok && paint(image, await response.blob()));
  const name = label ?? path.split("/").pop();
  return element("li", { title: path }, image, element("span", {}, name), element("small", {}, score.toFixed(3)));
}

function show(file, answer, seconds) {
  pictures.splice(0).forEach((url) => URL.revokeObjectURL(url));
  $("query").hidden = false;
  paint($("query"), file);
  $("label").textContent = answer.label ?? "";
  const share = (part) => `${(100 * part).toFixed(about.classes ? 1 : 0)}%${about.classes ? "" : " of neighbours"}`;
  const line = ({ label, probability }) =>
    element("li", {}, element("span", {}, label), element("small", {}, share(probability)));
  $("top").replaceChildren(...answer.top.map(line));
  $("similar").hidden = !answer.neighbours.length;
  $("neighbours").replaceChildren(...answer.neighbours.map(tile));
  const steps = Object.entries(answer.times_ms).map(([step, ms]) => `${step} ${ms.toFixed(1)}`);
  $("times").textContent = `${Math.round(1000 * seconds)} ms there and back. On the server, in ms: ${steps.join(", ")}.`;
  $("result").hidden = false;
}

async function send(file) {
  if (!file || !about.model) return;
  const own = ++latest, start = performance.now();
  $("result").hidden = true;
  if (file.size > about.most_bytes) return say(`That file is over ${about.most_bytes / 2 ** 20} MiB.`, true);
  say("Looking…");
  const answer = await ask("v1/image", { method: "POST", body: file })
    .then((response) => response.json())
    .catch(() => ({ error: "the server did not answer" }));
  if (own !== latest) return;
  if (answer.error) return say(`${file.name}: ${answer.error}`, true);
  say("");
  show(file, answer, (performance.now() - start) / 1000);
}

for (const input of [$("camera"), $("file")]) {
  input.onchange = () => {
    send(input.files[0]);
    input.value = "";
  };
}
$("query").onerror = () => ($("query").hidden = true); // the server reads more formats than a browser does
$("login").onsubmit = (event) => {
  event.preventDefault();
  token = $("token").value.trim();
  connect();
};
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    event.preventDefault();
    document.body.classList.toggle("over", kind === "dragover");
    if (kind === "drop") send(event.dataTransfer.files[0]);
  });
}
document.onpaste = (event) => send(event.clipboardData.files[0]);
connect();
