"""The page in Chromium, used as a person would use it."""

import shutil

from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from servers import wait_for


class Browser:
    def __init__(self):
        options = webdriver.ChromeOptions()
        for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage"):  # The sandbox refuses to run as root.
            options.add_argument(flag)
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        driver = shutil.which("chromedriver")  # Without a path, Selenium would try to download one.
        assert driver, "Install Debian's chromium and chromium-driver."
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(driver))

    def open(self, url, width=1200, height=760, state="ready"):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        self.driver.get("about:blank")
        self.errors()
        self.driver.get(url)
        wait_for(lambda: self.text("#state") == state)
        return self

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
        return self.driver.execute_script(script, selector)

    def text(self, selector):
        """Of the last match."""
        return "".join(self.texts(selector)[-1:])

    def press(self, *keys, holding=None):
        """Types wherever the focus is."""
        actions = ActionChains(self.driver)
        if holding:
            actions.key_down(holding).send_keys(*keys).key_up(holding).perform()
        else:
            actions.send_keys(*keys).perform()

    def set_options(self, **options):
        self.find("#show-options").click()
        for name, value in options.items():
            self.find(f"[name={name}]").send_keys(str(value))
        self.find("#show-options").click()

    def send(self, text):
        self.find("#prompt").send_keys(text, Keys.ENTER)

    def reply(self):
        wait_for(self.find("#send").is_displayed, 180)
        return self.text(".text")

    def ask(self, text):
        self.send(text)
        return self.reply()

    def errors(self):
        """The console's errors since the last call, which include whatever the content security policy blocked."""
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["level"] == "SEVERE"]
