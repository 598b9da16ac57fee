# ruff: noqa: RUF001
"""Column-name recognition, in the languages and spellings of brokers and data vendors."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

PRICES = ("open", "high", "low", "close")
OHLCV = (*PRICES, "volume")
# Within a role, an earlier word wins: "Close" over "Last", a count of shares over "Volumen".
_WORDS = {
    "open": """open opening opn first o eröffnung eroeffnung eröffnungskurs eröffn erster
        ouverture ouv premier apertura abertura otwarcie açılış открытие откр öppning
        öppningskurs öppen openingskurs pembukaan mở mởcửa 开盘 开盘价 開盤 開盤價 开市 開市
        始値 시가 오픈 prcod preabe""",
    "high": """high highest hgh max maximum hi h hoch höchst höchstkurs tageshoch haut plushaut
        máximo máxima máx massimo najwyższy maks maksimum yüksek максимум макс högst högsta
        hoog hoogste tertinggi cao caonhất 最高 最高价 最高價 高 高値 고가 prchd premax""",
    "low": """low lowest lw min minimum lo l tief tiefst tiefstkurs tagestief bas plusbas
        mínimo mínima najniższy düşük минимум мин lägst lägsta laag laagste terendah thấp
        thấpnhất 最低 最低价 最低價 低 安値 저가 prcld premin""",
    "close": """close closing cls closelast c schlusskurs schluss clôture fermeture cierre
        fechamento chiusura zamknięcie kapanış закрытие stängning slutkurs slot slotkoers
        đóngcửa 收盘 收盘价 收盤 收盤價 收市 終値 종가 clot prccd preult
        last latest ltp settle settlement
        zuletzt letzter dernier último última ostatnio şimdi senaste laatste terakhir lầncuối
        现价 현재가 prc dlyprc mthprc price kurs cours precio preço prezzo цена""",
    "volume": """stück stücke stuecke stückzahl volume vol v realvolume totalvolume basevolume
        volumetraded tradedvolume totaltradedquantity tottrdqty ttltrdqnty ttltradgvol
        sharestraded numberofshares noofshares shares quantity qty quantidade volumeqty
        volumefrom volumen volumi wolumen wol hacim hac объём volym kl khốilượng 成交量 交易量
        成交股數 出来高 売買高 거래량 总手 cshtrd dlyvol mthvol quatot tickvol tickvolume
        totalticks""",
    "time": """index opentime timeperiodstart starttime timeopen datetime timestamp unix
        unixtimestamp unixtime epoch tsevent gmttime localtime date time tradedate tradingday
        dtyyyymmdd dt ts t utc start begin windowstart day datum zeit uhrzeit data fecha hora
        heure ora czas tarih saat дата время tanggal ngày 日期 交易日期 时间 時間 日付 日時
        時刻 年月日 날짜 일자 시간 hour month period""",
    "symbol": """symbol ticker tckrsymb tscode instrument pair isin code secid ativo 股票代码
        代码 証券コード 銘柄コード 종목코드 stock asset coin contract name series
        tic sym symb ric cusip sedol figi permno gvkey""",
}
_FILLERS = {"price", "px", "pric", "value", "rate", "kurs", "cours", "precio", "preco", "de", "gia"}
# Words that mark a price as adjusted. Listed under "close", such a name would be the raw close.
_ADJUSTED = {
    "adj",
    "adjusted",
    "adjust",
    "adjustment",
    "ajustado",
    "ajuste",
    "ajustee",
    "bereinigt",
}
_TIME_WORDS = {"time", "date", "datetime", "timestamp"}
_NOT_THIS_BAR = {"prev", "previous", "prvs", "pre", "next", "change", "chg", "pct", "percent", "52"}
_NOT_THIS_BAR |= {"52w", "week", "interest", "int", "avg", "average", "ma", "ratio", "implied"}
_NOT_THIS_BAR |= {"weight", "weighted", "vwap"}
_ACTIONS = {
    "dividend": """dividend dividends exdividend div divs divcash cashdividend dividendamount
        dividendpershare divamt dividende dividendo dividendos""",
    "split": """split splits stocksplit stocksplits splitfactor splitratio splitcoefficient
        cfacpr""",
    "capital_gain": "capitalgain capitalgains",
    "adj_factor": "adjfactor adjustfactor adjustmentfactor",
    "total_return": "ret dlyret mthret",
}
CORPORATE_ACTIONS = ("adj_close", *_ACTIONS)
_LIKE_ACTION = (
    r"\b(adj(ust\w*)?|div(idend\w*|s)?|splits?|distributions?|cap\w* gains?|tot\w* ret\w*)\b"
)
_STARTS, _ENDS = {"open", "opening", "start", "begin"}, {"close", "closing", "end", "ending"}
_SPANS = {"ts", "period", "bar", "window", "interval", "candle"}
SIDES = ("bid", "ask", "mid", "adj")


class Meaning(NamedTuple):
    """A column name's role, and its rank among that role's names. A lower rank is preferred."""

    role: str
    rank: int
    # What else the name says: "bid" in BidOpen, "aapl" in AAPL.Close, "adj" in Adj Close.
    qualifier: str


def fold(text: str) -> str:
    """Lower case, without accents."""
    text = unicodedata.normalize("NFKD", text.casefold().replace("\u0131", "i"))
    return "".join(letter for letter in text if not unicodedata.combining(letter))


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


_ROLES = {
    fold(word): (role, rank)
    for role, text in _WORDS.items()
    for rank, word in reversed(list(enumerate(text.split())))
}
# The rank of a name such as "Bar Time". One such as "Close Time" comes just after it.
VAGUE_TIME = 1000
# The rank of a name such as "Adjusted", which a flag or a factor may have too.
VAGUE_CLOSE = 1000


@lru_cache(maxsize=4096)
def meaning(name: str) -> Meaning | None:
    """The role that a column's name suggests, if any."""
    # A table copied from a web page has each tooltip after its name.
    name = re.sub(r"^((?:Adj )?Close)\s*(?:Adjusted close|Close) price .*", r"\1", name)
    if "%" in name or len(name) > 80:
        return None
    if vague := re.fullmatch(r"(?i)(.+\.)?adjusted|adj(usted)?[\W_]*price", name):
        close = meaning(f"{vague[1] or ''}Adj Close")
        return close and close._replace(rank=VAGUE_CLOSE)
    # Strip numbering ("1. open") and units ("Close (USD)"), but keep "Close (adj)".
    name = re.sub(r"^\d[a-z]?\. ", "", name.strip())
    parts = words(re.sub(r"(?i)(?<=\S)\s*[(\[\uff08](?!adj|bid|ask|prev|52).*", "", name))
    parts = ["adj" if part in _ADJUSTED else part for part in parts]
    if len(parts) == 1 and parts[0].startswith(SIDES) and parts[0][3:] in _ROLES:
        parts = [parts[0][:3], parts[0][3:]]
    if parts == ["closeadj"]:
        parts = ["close", "adj"]
    if "".join(parts) in ("end", "endtime", "closetime"):
        return Meaning("time", VAGUE_TIME + 1, "")
    plain = [part for part in parts if part not in _FILLERS]
    for spelling in (parts, plain):
        if "".join(spelling) in _ROLES:
            return Meaning(*_ROLES["".join(spelling)], "")

    # "Bar Close" is a price, and "Bar End" a time.
    edges = _STARTS | _ENDS if "ts" in parts else {"start", "begin", "end", "ending"}
    if _TIME_WORDS & set(parts) or (_SPANS & set(parts) and edges & set(parts)):
        late = {*_ENDS, "high", "low", "expiry", "expiration"} & set(parts)
        return Meaning("time", VAGUE_TIME + bool(late), "")
    if _NOT_THIS_BAR & set(parts):
        return None
    short_allowed = bool(set(SIDES) & set(parts))
    found = [part for part in plain if part in _ROLES and (len(part) > 2 or short_allowed)]
    found = [part for part in found if _ROLES[part][0] not in ("time", "symbol")]
    if not found:
        return None
    # In "LOW.Open" the first word is a ticker.
    plain.remove(found[-1])
    return Meaning(*_ROLES[found[-1]], "".join(plain))


def has_role(name: str, *roles: str) -> bool:
    found = meaning(name)
    return found is not None and found.role in roles


@lru_cache(maxsize=4096)
def action_of(name: str) -> str | None:
    """The corporate-action role, such as "dividend", that a column's name gives, if any."""
    spelling = "".join(words(re.sub(r"^\d[a-z]?\. |\s*\([^%]*\)$", "", name[:80])))
    found = (role for role, text in _ACTIONS.items() if spelling in text.split())
    return None if "%" in name else next(found, None)


def is_like_action(name: str) -> bool:
    is_other = meaning(name) is not None and not has_role(name, "close")
    return not is_other and bool(re.search(_LIKE_ACTION, " ".join(words(name[:80]))))


def names_start(name: str) -> bool:
    """Whether a column of times is named for the bars' starts."""
    return has_role(name, "time") and bool(_STARTS & _time_words(name))


def names_end(name: str) -> bool:
    return has_role(name, "time") and bool(_ENDS & _time_words(name))


def _time_words(name: str) -> set[str]:
    return {word.removesuffix("time") for word in words(name)}


def is_derived(name: str) -> bool:
    """Whether a name says that its column is a change, an average or another bar's value."""
    return "%" in name or bool(_NOT_THIS_BAR & set(words(name[:80])))


def count_roles(names: Iterable[str]) -> int:
    """The number of distinct roles that these names suggest."""
    return len({found.role for found in map(meaning, names) if found})
