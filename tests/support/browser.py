"""Headless Chromium and Firefox, driven by Selenium. Neither can look up a host name, so neither leaves this machine."""

import contextlib
import os
import shutil
import time
import warnings

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from support import tools
from support.paths import TOOLS

PATIENCE = 60
"""Seconds after which a page counts as stuck."""
WINDOW_SIZE = 1100, 700
CHROMIUM_FLAGS = [
    "--headless",
    # CI runs as root, which the sandbox refuses.
    "--no-sandbox",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-smooth-scrolling",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# geckodriver itself turns off updates and telemetry.
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "general.smoothScroll": False,
    # Without a display it would report no mouse.
    "ui.primaryPointerCapabilities": 6,
    "ui.allPointerCapabilities": 6,
}


def chromium_options():
    options = webdriver.ChromeOptions()
    options.binary_location = installed("PACKWISE_CHROMIUM", "chromium", "google-chrome")
    for flag in CHROMIUM_FLAGS:
        options.add_argument(flag)
    return options


def firefox_options():
    options = webdriver.FirefoxOptions()
    options.binary_location = installed("PACKWISE_FIREFOX", "firefox-esr", "firefox")
    options.add_argument("--headless")
    for name, value in FIREFOX_PREFERENCES.items():
        options.set_preference(name, value)
    return options


def installed(variable, *names):
    path = next(filter(None, [os.environ.get(variable), *map(shutil.which, names)]), None)
    tools.require(path, f"{names[0]} (or {variable}, its path)")
    return path


@contextlib.contextmanager
def launch(name):
    """Given the path of a driver, Selenium neither downloads one nor reports its use."""
    if name == "chromium":
        options, start = chromium_options(), webdriver.Chrome
        service = webdriver.ChromeService(tools.program("chromedriver"))
    else:
        options, start = firefox_options(), webdriver.Firefox
        service = webdriver.FirefoxService(tools.program(str(TOOLS / "geckodriver" / "bin" / "geckodriver")))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        options.ignore_local_proxy_environment_variables()
    with start(options=options, service=service) as driver:
        driver.set_window_size(*WINDOW_SIZE)
        yield driver


def eventually(get, check=bool):
    """Waits until `get()` gives a value that passes `check`, and returns that value."""
    deadline = time.monotonic() + PATIENCE
    while not check(value := get()):
        assert time.monotonic() < deadline, f"it is still {value!r}"
        time.sleep(0.02)
    return value


class ChatPage:
    """What a user can see and do on the chat page. Looking and clicking wait for their element."""

    def __init__(self, driver):
        self.driver = driver
        self.run = driver.execute_script

    def open(self, url):
        self.driver.get(url)
        self.find("#model option, #keyForm, #offline")

    def reload(self):
        self.driver.refresh()
        self.find("#model option, #keyForm, #offline")

    def _visible(self, selector, then):
        visible = (
            "[...document.querySelectorAll(arguments[0])].filter((n) => (n.closest('select') ?? n).checkVisibility())"
        )
        return self.run(f"return {visible}{then}", selector)

    def find(self, selector):
        """The last visible match."""
        return eventually(lambda: self._visible(selector, ".at(-1)"))

    def texts(self, selector):
        return self._visible(selector, ".map((node) => node.textContent.trim())")

    def expect(self, selector, *texts):
        """Waits until the visible matches have exactly these texts."""
        eventually(lambda: self.texts(selector), list(texts).__eq__)

    def expect_part(self, selector, part):
        eventually(lambda: self.texts(selector), lambda texts: any(part in text for text in texts))

    def button(self, name):
        """The last enabled button with this label or text."""
        named = ".filter((node) => (node.ariaLabel ?? node.textContent.trim()) === arguments[1]).at(-1)"
        script = f"return [...document.querySelectorAll(arguments[0])].filter((n) => n.checkVisibility()){named}"
        return eventually(lambda: self.run(script, "button:enabled", name))

    def click(self, name):
        self.button(name).click()

    def fill(self, selector, text, *keys):
        field = self.find(selector)
        self.run("arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input'))", field, text)
        if keys:
            field.send_keys(*keys)

    def send(self, text):
        self.button("Send")
        self.fill("#text", text, Keys.ENTER)
        eventually(lambda: self.draft, "".__eq__)

    def ask(self, text):
        self.send(text)
        self.settle()

    def settle(self):
        """Waits until the answer has ended and is rendered."""
        self.expect("[aria-busy=true]")

    @property
    def draft(self):
        return self.driver.find_element(By.ID, "text").get_property("value")
