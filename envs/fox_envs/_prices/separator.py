"""Which mark separates the fields of delimited text."""

import re
from collections import Counter

from fox_envs._prices.lines import first_lines, is_data, is_number, split
from fox_envs._prices.notes import Notes
from fox_envs._prices.vocabulary import known_names, meaning

# A comma comes late because it is also a decimal mark.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}


def find_separator(data: bytes, notes: Notes) -> tuple[bytes, str]:
    head = first_lines(data)
    wrapped = re.compile(r'"(?=.*[,;\t])(?:[^"]|"")*+"')
    if sum(bool(wrapped.fullmatch(line)) for line in head) > len(head) / 2:
        notes.say("removed the quotes around whole lines")
        data = re.sub(rb'(?m)^"(.*)"$', lambda line: line[1].replace(b'""', b'"'), data)
        head = first_lines(data)
    single = re.compile(r"'[^']*'[,;\t|].*")
    if sum(bool(single.fullmatch(line)) for line in head) > len(head) / 2 and b'"' not in data:
        data = data.replace(b"'", b'"')
        head = first_lines(data)

    def score(separator: str) -> tuple[bool, int]:
        rows = [split(line, separator) for line in head[:10] + head[10:][-30:]]
        names = max(map(known_names, rows), default=0)
        lines = sum(map(is_data, rows))
        # Spaces occur inside times and titles, so they need stronger evidence.
        if separator == " ":
            lines = sum(is_data(row) and sum(map(is_number, row)) >= 4 for row in rows)
            return names >= 3 and lines > 0, lines - 1
        return names >= 2, lines

    scores = {separator: score(separator) for separator in SEPARATORS}
    most = max(lines for _, lines in scores.values())
    if most <= 0:
        marks = Counter(re.findall(r"""[^\w\s"'./+-]""", head[len(head) // 2]))
        for mark, count in marks.most_common(3):
            if count >= 4 and mark not in SEPARATORS and score(mark)[1] > 0:
                notes.say(f"fields are separated by {mark!r}")
                return data.replace(mark.encode(), b"\t"), "\t"
    # A header that splits is decisive, unless only a title does, and no row.
    separator = max(
        scores, key=lambda s: (scores[s][1] > most / 2, scores[s][0], scores[s][1] > 0, s != " ")
    )
    if separator != ",":
        notes.say(f"fields are separated by {SEPARATORS[separator]}")
    if separator == " ":
        data = re.sub(rb"(?m)^ +| +$", b"", re.sub(rb"[ \t]+", b" ", data))
        data = re.sub(rb"(?i)\b(adj) (close)\b", rb"\1_\2", data, count=1)
        header = next((row for row in map(str.split, head) if known_names(row) >= 3), None)
        if header and sum(m.role == "time" for m in map(meaning, header) if m) < 2:
            data = re.sub(rb"(?<=\d) (?=\d\d?:\d\d)", b"T", data)
    elif re.search(re.escape(separator) + ' +"', "\n".join(head)):
        data = re.sub(re.escape(separator.encode()) + b' +"', separator.encode() + b'"', data)
    return data, separator
