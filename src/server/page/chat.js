import { element, markdown } from "./markdown.js";

const [model, key, clear, log, attached, attach, files, prompt, send, stop] =
  "model key clear log attached attach files prompt send stop".split(" ").map((id) => document.getElementById(id));
let messages = [];
let running = null;

async function call(path, options = {}) {
  const headers = key.value ? { authorization: `Bearer ${key.value}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) key.hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function showModel() {
  try {
    const [served] = (await (await call("v1/models")).json()).data;
    model.textContent = served.id;
    attach.hidden = !served.input_modalities?.includes("image");
  } catch (error) {
    model.textContent = `vkgraph: ${error.message}`;
  }
}

function showAttached(url) {
  const button = element("button", [element("img", [], { src: url, alt: "Remove the image" })], { title: "Remove" });
  button.onclick = () => button.remove();
  attached.append(button);
}

async function attachAll(chosen) {
  for (const file of chosen) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => (reader.onloadend = resolve));
    if (reader.result) showAttached(reader.result);
    else log.append(element("p", [`${file.name} cannot be read`], { className: "error" }));
  }
}

// Takes the images of a paste or a drop, unless it also has text, as a copied table does.
function takeImages(event, data) {
  const images = [...data.files].filter((file) => file.type.startsWith("image/"));
  if (!images.length || (data.types.includes("text/plain") && data.types.includes("text/html"))) return;
  event.preventDefault();
  attachAll(images);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the server closed the connection");
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// Shows `answer`, and returns the article with a function that draws it again at the next frame.
function show(answer) {
  const [thoughts, content] = [element("div"), element("div", [], { className: "content" })];
  const fold = element("details", [element("summary"), thoughts], { hidden: true });
  const article = log.appendChild(element("article", [fold, content], { className: "assistant" }));
  const request = running;
  const isRunning = () => running === request;
  let frame = 0;
  const draw = () => {
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 100;
    fold.hidden = !answer.reasoning_content;
    fold.firstChild.textContent = isRunning() && !answer.content ? "Reasoning…" : "Reasoning";
    thoughts.textContent = answer.reasoning_content;
    content.replaceChildren(...markdown(answer.content));
    if (follows) log.scrollTop = log.scrollHeight;
    frame = 0;
  };
  return [article, () => (frame ||= requestAnimationFrame(draw))];
}

async function ask() {
  const text = prompt.value;
  const urls = [...attached.querySelectorAll("img")].map((image) => image.src);
  if (running || !(text.trim() || urls.length)) return;
  running = new AbortController();
  [prompt.value, send.hidden, stop.hidden] = ["", true, false];
  attached.replaceChildren();
  const images = urls.map((src) => element("img", [], { src, alt: "An attached image" }));
  log.append(element("article", [...images, text], { className: "user" }));
  log.scrollTop = log.scrollHeight;

  const history = messages;
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: urls.length ? [...parts, { type: "text", text }] : text };
  const answer = { role: "assistant", content: "", reasoning_content: "" };
  const [article, redraw] = show(answer);
  try {
    const request = { messages: [...history, question], stream: true, stream_options: { include_usage: true } };
    const options = { method: "POST", body: JSON.stringify(request), signal: running.signal };
    let firstToken;
    for await (const { choices: [choice], usage } of chunks(await call("v1/chat/completions", options))) {
      const { content = "", reasoning_content = "" } = choice?.delta ?? {};
      if (content || reasoning_content) firstToken ??= performance.now();
      answer.content += content;
      answer.reasoning_content += reasoning_content;
      if (choice?.finish_reason === "length") article.append(element("small", ["The context is full. "]));
      if (usage && firstToken) {
        const speed = (usage.completion_tokens - 1) / (Math.max(performance.now() - firstToken, 1) / 1000);
        article.append(element("small", [`${usage.completion_tokens} tokens, ${speed.toFixed(1)} tokens/s`]));
      }
      redraw();
    }
  } catch (error) {
    const isStopped = running.signal.aborted;
    article.append(isStopped ? element("small", ["Stopped"]) : element("p", [error.message], { className: "error" }));
    if (!isStopped) prompt.value ||= text;
    if (!isStopped && !attached.children.length) urls.forEach(showAttached);
  }
  if (answer.content || answer.reasoning_content) history.push(question, answer);
  [running, send.hidden, stop.hidden] = [null, false, true];
  redraw();
  prompt.focus();
}

send.onclick = ask;
stop.onclick = () => running?.abort();
attach.onclick = () => files.click();
files.onchange = () => {
  attachAll([...files.files]);
  files.value = "";
};
prompt.onpaste = (event) => takeImages(event, event.clipboardData);
prompt.ondrop = (event) => takeImages(event, event.dataTransfer);
key.onchange = showModel;
clear.onclick = () => {
  running?.abort();
  messages = [];
  log.replaceChildren();
};
prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ask();
};
showModel();
