"""Renders a report: one HTML file that needs no script, font or network."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fox_agent import __version__
from fox_agent.evaluation import formatting
from fox_agent.evaluation.report import charts

_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "figure": formatting.figure,
    "dates": formatting.dates,
    "interval": formatting.interval,
    "svg": lambda figure: Markup(charts.to_svg(figure)),
}


def render(page: str, **values: Any) -> str:
    template = _TEMPLATES.get_template(f"{page}.html.j2")
    return template.render(version=__version__, formatting=formatting, **values)
