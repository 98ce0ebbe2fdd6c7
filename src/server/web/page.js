import { startChat } from "./chat.js";
import { startLiveView } from "./live.js";

// A narrow screen shows one of the two at a time.
const tabs = document.querySelectorAll("nav button");
for (const tab of tabs) {
  tab.onclick = () => {
    document.body.dataset.view = tab.dataset.view;
    for (const each of tabs) each.ariaPressed = String(each === tab);
  };
}

startChat();
startLiveView();
