"""What the dashboard and the alert rules ask of a scrape."""

import json
import re
from pathlib import Path

import yaml

FOLDER = Path(__file__).parents[1] / "monitoring"
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
QUERIES = [
    *(f"{rule['expr']} {' '.join(rule['annotations'].values())}" for rule in RULES),
    *(f"{target['expr']} {target.get('legendFormat', '')}" for target in TARGETS),
    *(variable["query"] for variable in DASHBOARD["templating"]["list"]),
]
_LABELS = r"(?:by|without|ignoring|on) \((.*?)\)|(\w+)=~|\{\{(\w+)\}\}|\$labels\.(\w+)|, (\w+)\)$"


def lacking(samples, queries=QUERIES):
    """The series, labels and label values that the queries use, and these samples do not have."""
    found = set()
    for query in queries:
        labels = {"job", "instance"}  # Prometheus adds these.
        for name, matchers in re.findall(r"(hiradix_\w+)(\{.*?\})?", query):
            series = [sample.labels for sample in samples if sample.name == name]
            labels.update(*series)
            found.update([name] * (not series))
            for label, value in re.findall(r'(\w+)="(.*?)"', matchers):
                if series and value not in (each.get(label) for each in series):
                    found.add(f"{label}={value}")
        if any(sample.name in query for sample in samples):
            used = " ".join(map("".join, re.findall(_LABELS, query)))
            found |= set(re.findall(r"\w+", used)) - labels
    return found
