"""Words the likely cause of a failed connection to the coordinator, and what mends it."""

import socket
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from urllib.request import getproxies, proxy_bypass

import httpx

from potluck.core.retry import exception_chain

CLOCK_TOLERANCE_SECONDS = 300
"""The largest difference between two machines' clocks that is not reported."""

_WRONG_HOST = (62, 64)
"""OpenSSL's codes for a certificate that is for another name, or another IP address."""
_NOT_YET_VALID, _EXPIRED = 9, 10
"""OpenSSL's codes for a certificate whose dates do not include this machine's time."""
_TIME_UNITS = (("years", 365 * 86400), ("days", 86400), ("hours", 3600), ("minutes", 60))


@dataclass(frozen=True)
class FailedConnection:
    """A request that got no answer, with the facts that point to its cause."""

    error: httpx.RequestError
    url: httpx.URL
    company_ca: Path | None
    has_worked: bool
    """Whether the coordinator has answered this process before."""
    measure_clock: Callable[[], float | None]
    """Returns how many seconds this machine's clock is ahead of the server's, if that is known."""

    def explain(self) -> str:
        """Return a message that names the likely cause, and the fix."""
        via = " (or the proxy that HTTPS_PROXY names)" if proxy_for(self.url) else ""
        for cause in exception_chain(self.error):
            match cause:
                case httpx.ProxyError():
                    return (
                        f"The proxy will not connect to {self._endpoint}: {cause}. "
                        "Check HTTPS_PROXY."
                    )
                case socket.gaierror():
                    return f"DNS cannot find the host {self.url.host}{via}. Check the name."
                case ssl.SSLCertVerificationError():
                    return self._explain_certificate(cause)
                case ConnectionRefusedError():
                    return f"Nothing listens at {self._endpoint}{via}. Is `potluck serve` running?"
                case httpx.TimeoutException():
                    return self._explain_timeout(f"{self._endpoint}{via}")
                case ssl.SSLError(reason="WRONG_VERSION_NUMBER" | "RECORD_LAYER_FAILURE"):
                    return f"What listens at {self._endpoint} does not speak TLS."
        reason = str(self.error).rstrip(".") or type(self.error).__name__
        return f"The connection to {self._endpoint} failed: {reason}."

    @property
    def _endpoint(self) -> str:
        return f"{self.url.host}, port {self.url.port or 443}"

    def _explain_timeout(self, endpoint: str) -> str:
        if not isinstance(self.error, httpx.ConnectTimeout):
            return (
                f"The connection to {endpoint} has gone silent. The network has dropped it, or the "
                "coordinator is too busy to answer."
            )
        # A machine's kernel accepts connections for a process that is too busy to take them.
        if "handshake" in str(self.error):
            return (
                f"The coordinator at {endpoint} is busy or has hung: the port is open, but nothing "
                "answers there in time. Its operator should check the machine's load."
            )
        if self.has_worked:
            return f"No answer from {endpoint} any more. The network or that machine is down."
        return f"No answer from {endpoint}. A firewall may block that port."

    def _explain_certificate(self, error: ssl.SSLCertVerificationError) -> str:
        if error.verify_code in _WRONG_HOST:
            return (
                f"The certificate at {self._endpoint} is for another host. Use the address that "
                "the coordinator was given with `potluck serve --url`."
            )
        if error.verify_code in (_NOT_YET_VALID, _EXPIRED):
            state = "has expired" if error.verify_code == _EXPIRED else "is not valid yet"
            return self._explain_dates(f"the certificate of {self.url.host} {state}")
        advice = "If a company CA signs or inspects the connection, give it with --ca FILE."
        if self.company_ca:
            advice = (
                f"The company CA in {self.company_ca} does not vouch for it either. That file "
                "needs the CA that signed the certificate."
            )
        return (
            f"The certificate of {self.url.host} is not trusted: {error.verify_message}. {advice} "
            "If the coordinator was set up anew, ask for a new invitation."
        )

    def _explain_dates(self, problem: str) -> str:
        offset = self.measure_clock()
        if offset is None:
            return f"By this machine's clock, {problem}. Check that clock first."
        if abs(offset) > CLOCK_TOLERANCE_SECONDS:
            return f"{describe_wrong_clock(offset)} By this machine's clock, {problem}."
        return (
            f"The clocks of both machines agree that {problem}. The coordinator's operator must "
            "renew it. `potluck serve` renews its own certificate when it starts."
        )


def describe_wrong_clock(offset: float) -> str:
    """Say that this machine's clock is `offset` seconds ahead of the coordinator's, or behind."""
    unit, seconds = next((own for own in _TIME_UNITS if abs(offset) >= 2 * own[1]), _TIME_UNITS[-1])
    direction = "ahead of" if offset > 0 else "behind"
    return (
        f"A clock is wrong: this machine's is {abs(offset) / seconds:.0f} {unit} {direction} the "
        "coordinator's. Set whichever is wrong."
    )


def clock_offset(response: httpx.Response) -> float | None:
    """Return how many seconds this machine's clock is ahead of a response's Date, if it has one."""
    date = parsedate_tz(response.headers.get("Date", ""))
    return time.time() - mktime_tz(date) if date else None


def proxy_for(url: httpx.URL) -> str | None:
    """Return the proxy through which the environment sends requests for a URL, if there is one."""
    proxies = getproxies()
    proxy = proxies.get("https") or proxies.get("all")
    if not proxy or proxy_bypass(f"{url.host}:{url.port or 443}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
