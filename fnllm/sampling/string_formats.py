"""A regular expression for each `format` of a string. It may leave out rare forms."""

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DATE = rf"({_YEAR}-({_DAY})|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d+)?(Z|[+-]{_MINUTE})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_BYTE, _HEX = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", "[0-9a-fA-F]"
_URI_CHARACTER = rf"([\w.~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_URI_PATH, _URI_QUERY = f"(/{_URI_CHARACTER}*)*", f"({_URI_CHARACTER}|[/?])*"


def _hextets(most: int) -> str:
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(more: str) -> str:
    digit = f"[A-Za-z0-9{more}]"
    return f"({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?"


_EMAIL = rf"{_ATOM}(\.{_ATOM})*@{_HOST}"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_IPV6 = "|".join(
    [
        f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}",
        *(f"{_hextets(n)}::{_hextets(7 - n)}" for n in range(8)),
    ]
)
_IPV4_PREFIXED = rf"{_IPV4}/(3[0-2]|[12]?\d)"
_IPV6_PREFIXED = rf"({_IPV6})/(12[0-8]|1[01]\d|[1-9]?\d)"
_URI = (
    rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//({_HOST}(:\d+)?)?|/?{_URI_CHARACTER}+){_URI_PATH}"
    rf"(\?{_URI_QUERY})?(#{_URI_QUERY})?"
)

# llguidance has expressions of its own for these.
STANDARD = {
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": _EMAIL,
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": _uuid(_HEX, _HEX),
    "uri": _URI,
}
# The rest are pydantic's and OpenAPI's. Any other format, such as "path", is only a note.
PATTERNS = STANDARD | {
    **{f"uuid{n}": _uuid(str(n), "[89abAB]") for n in range(1, 9)},
    **dict.fromkeys(["base64", "byte"], _base64("+/")),
    **dict.fromkeys(["url", "iri", "multi-host-uri"], _URI),
    **dict.fromkeys(["ipv4interface", "ipv4network"], _IPV4_PREFIXED),
    **dict.fromkeys(["ipv6interface", "ipv6network"], _IPV6_PREFIXED),
    **dict.fromkeys(["ipvanyinterface", "ipvanynetwork"], f"{_IPV4_PREFIXED}|{_IPV6_PREFIXED}"),
    # Here llguidance allows what Python cannot read, such as a leap second.
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "base64url": _base64("_-"),
    "name-email": rf"\w+( \w+)* <{_EMAIL}>|{_EMAIL}",
    "idn-email": _EMAIL,
    "idn-hostname": _HOST,
    "fraction": r"-?\d+(/[1-9]\d*)?",
}
