// One question and its answer on the page.

import { element, renderMarkdown } from "./markdown.js";
import { renderTimeline } from "./timeline.js";

// Keeps the newest text in view, unless the reader has scrolled up.
function following(change) {
  const view = document.getElementById("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

const button = (label, onclick) => element("button", { type: "button", onclick }, [label]);

// Browsers give `navigator.clipboard` only to pages on localhost or HTTPS, and a server on the LAN is neither.
function copy(text) {
  const write = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", write, { once: true });
  return document.execCommand("copy");
}

export class TurnView {
  #turn;
  #ask;
  #frame = 0;
  #question;
  #thought = element("div", {});
  #thinking = element("details", { hidden: true }, [element("summary", {}, ["Thinking"]), this.#thought]);
  #body = element("div", { className: "text" });
  #answer = element("div", { className: "answer", ariaBusy: "true" }, [this.#thinking, this.#body]);

  // `ask` puts a question in this turn's place.
  constructor(turn, ask) {
    this.#turn = turn;
    this.#ask = ask;
    this.#question = element("p", { className: "question" }, [turn.question]);
    this.node = element("article", {}, [this.#question, this.#answer]);
  }

  add({ content, reasoning_content: thought }) {
    this.#turn.thought += thought ?? "";
    this.#turn.text += content ?? "";
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    following(() => {
      this.#thinking.hidden = !this.#turn.thought;
      this.#thought.textContent = this.#turn.thought;
      this.#body.replaceChildren(renderMarkdown(this.#turn.text));
    });
  }

  end() {
    const { notes, report, text, question } = this.#turn;
    this.#draw();
    const actions = element("div", { className: "actions" }, [
      button("Copy", ({ target }) => (target.textContent = copy(text) ? "Copied" : "Cannot copy")),
      button("Retry", () => this.#ask(question)),
      button("Edit", () => this.#edit()),
    ]);
    const lines = notes.map((note) => element("p", { className: "note" }, [note]));
    following(() => this.#answer.append(...lines, actions, report ? renderTimeline(report, report.tokens) : ""));
    this.#answer.ariaBusy = "false";
  }

  #edit() {
    const box = element("textarea", { value: this.#turn.question, rows: 3, ariaLabel: "Edited question" });
    const close = () => form.replaceWith(this.#question);
    const send = () => {
      if (!box.value.trim()) return;
      close();
      this.#ask(box.value);
    };
    const form = element("div", { className: "editor" }, [box, button("Cancel", close), button("Ask again", send)]);
    this.#question.replaceWith(form);
    box.focus();
  }
}
