"""Opens pages in real, headless browsers."""

import contextlib
import json
import os
import shutil
import socket
import tempfile
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.common.by import By

_FLAGS = (
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
    "--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage",
    "--hide-scrollbars",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
)  # fmt: skip
_FIREFOX = Path(__file__).parents[2] / ".venv-firefox/bin"
_SWITCHED_OFF = (
    "app.normandy.enabled", "app.update.auto", "browser.region.update.enabled",
    "browser.safebrowsing.malware.enabled", "browser.safebrowsing.phishing.enabled",
    "datareporting.healthreport.uploadEnabled", "datareporting.policy.dataSubmissionEnabled",
    "extensions.update.enabled", "media.gmp-manager.updateEnabled",
    "network.captive-portal-service.enabled", "network.connectivity-service.enabled",
    "toolkit.telemetry.enabled", "toolkit.telemetry.unified",
    # These two only start more processes, which takes time.
    "dom.ipc.processPrelaunch.enabled", "fission.autostart",
)  # fmt: skip


class NoBrowser(Exception):
    pass


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not (program and (driver := shutil.which("chromedriver"))):
        raise NoBrowser("needs chromium and chromedriver on PATH (Debian: chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # Or it opens the page of a search engine.
    start = {"session.restore_on_startup": 4, "session.startup_urls": ["about:blank"]}
    options.add_experimental_option("prefs", start)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        for flag in (
            *_FLAGS,
            f"--user-data-dir={profile}",
            *["--no-sandbox"] * (os.geteuid() == 0),
        ):
            options.add_argument(flag)
        # Given a driver, Selenium downloads nothing.
        with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
            yield Chromium(session)


@contextlib.contextmanager
def firefox():
    program, driver = _FIREFOX / "FirefoxApp/firefox", _FIREFOX / "geckodriver"
    if not (program.exists() and driver.exists()):
        raise NoBrowser("needs Firefox and geckodriver; run scripts/install-firefox")
    # No setting keeps Firefox from every one of its maker's services.
    if any(name != "lo" for _, name in socket.if_nameindex()):
        raise NoBrowser("Firefox runs only on a network of nothing but loopback; use scripts/test")
    options = webdriver.FirefoxOptions()
    options.binary_location = str(program)
    options.add_argument("--headless")
    options.enable_bidi = True  # Only this protocol can make a window as narrow as a phone.
    for name in _SWITCHED_OFF:
        options.set_preference(name, False)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        service = webdriver.FirefoxService(str(driver), env=os.environ | {"HOME": home})
        with webdriver.Firefox(options, service) as session:
            yield Firefox(session)


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, path, fragment="", *, width=1280, height=900, scheme="light"):
        self.run("try { sessionStorage.clear() } catch {}")
        self.driver.get("about:blank")
        self._prepare(width, height, scheme)
        self.driver.get(path.absolute().as_uri() + fragment)
        self.wait_for_paint()
        return self

    def travel(self, steps):
        """Go back or forward within the page, as the browser's buttons do."""
        script = "addEventListener('hashchange', () => arguments[1](), {once: true});"
        self.driver.execute_async_script(script + "history.go(arguments[0])", steps)

    def reload(self):
        self.driver.refresh()
        self.wait_for_paint()

    @property
    def fragment(self):
        return self.run("return location.hash")

    def is_in_view(self, selector):
        """Whether the start of the first such element is on the screen, with nothing over it."""
        script = """
            const wanted = document.querySelector(arguments[0]);
            const box = wanted.getClientRects()[0];
            return wanted.contains(document.elementFromPoint(box.left + 3, box.top + 6));
        """
        return self.run(script, selector)

    def wait_for_paint(self):
        script = "requestAnimationFrame(() => requestAnimationFrame(arguments[0]))"
        self.driver.execute_async_script(script)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """Of each such element that is shown."""
        script = "return [...document.querySelectorAll(arguments[0])]"
        script += ".filter(e => e.checkVisibility()).map(e => e.textContent.trim())"
        return self.run(script, selector)

    def press(self, *keys):
        webdriver.ActionChains(self.driver, duration=0).send_keys(*keys).perform()


class Chromium(Browser):
    def _prepare(self, width, height, scheme):
        command = self.driver.execute_cdp_cmd
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        command("Emulation.setDeviceMetricsOverride", screen)
        preference = {"name": "prefers-color-scheme", "value": scheme}
        command("Emulation.setEmulatedMedia", {"features": [preference]})
        self.requests()

    def requests(self):
        """The addresses asked for since the last call."""
        events = (
            json.loads(each["message"])["message"] for each in self.driver.get_log("performance")
        )
        sent = (each for each in events if each["method"] == "Network.requestWillBeSent")
        return [each["params"]["request"]["url"] for each in sent]

    def complaints(self):
        """Errors of scripts, and whatever the page's policy refused, since the last call."""
        return [each["message"] for each in self.driver.get_log("browser")]


class Firefox(Browser):
    def __init__(self, driver):
        super().__init__(driver)
        self._errors = []
        driver.script.add_javascript_error_handler(self._errors.append)

    def _prepare(self, width, height, scheme):
        assert scheme == "light", "Firefox keeps the system's scheme, so use the page's switch"
        self.driver.browsing_context.set_viewport(
            context=self.driver.current_window_handle, viewport={"width": width, "height": height}
        )

    def complaints(self):
        """Errors of scripts since the last call."""
        found, self._errors[:] = list(self._errors), []
        return found
