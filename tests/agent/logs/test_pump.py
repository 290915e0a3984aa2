import itertools
import json
import os
import random
import shlex
import subprocess
from urllib.parse import quote, quote_plus

import pytest

from trainctl.agent.logs.pump import Pump
from trainctl.agent.logs.secrets import Masker
from trainctl.testing import eventually

KEY = "-----BEGIN KEY-----\nMIIEvQIBADANBgkq\nhkiG9w0BAQEFAASC\n-----END KEY-----\n"
SECRETS = {"TOKEN": "hf_k8Jq2ZrT0v", "KEY": KEY, "QUOTED": 'pa"ss\\wörd', "SHORT": "1"}


def pumped(chunks):
    """Each chunk is read before the next is written, so the splits are as given."""
    out = []
    pump = Pump(lambda source, lines: out.append(lines), Masker(SECRETS))
    read_end, write_end = os.pipe()
    stream, written = pump.add(read_end, "rank 0"), 0
    for chunk in chunks:
        written += os.write(write_end, chunk)
        while stream.received < written:
            os.sched_yield()
    os.close(write_end)
    eventually(lambda: stream.descriptor is None, "the end of the stream")
    pump.flush(stream)
    assert all(lines.endswith(b"\n") for lines in out)
    return b"".join(out)


@pytest.mark.parametrize("seed", range(5))
def test_secrets_are_masked_however_the_output_is_split(seed):
    text = f"a {SECRETS['TOKEN']} b\n{KEY}{json.dumps(SECRETS)}\n{SECRETS!r}\n"
    text += f"step 1 {SECRETS['TOKEN']}"
    data = text.encode()
    cuts = [0, *sorted(random.Random(seed).sample(range(1, len(data)), 30)), len(data)]
    out = pumped(data[start:end] for start, end in itertools.pairwise(cuts))
    assert out.startswith(b"a *** b\n***\n***\n")
    assert out.endswith(b"step 1 ***\n")
    assert not any(part in out for part in (b"k8Jq", b"MIIE", b"hkiG", b"ss\\"))


def test_an_endless_line_is_cut_but_never_inside_a_secret_or_a_letter():
    data = ("é日" + SECRETS["TOKEN"]).encode() * 20000
    lines = pumped(data[at : at + 49999] for at in range(0, len(data), 49999)).decode().split("\n")
    assert "".join(lines) == "é日***" * 20000
    assert max(map(len, lines)) < 1 << 17


def test_a_progress_bar_gives_a_line_an_update():
    out = pumped([b"\r 1%", b"\r50%\r", b"\ndone\r\n", b"\n", b"end"])
    assert out == b" 1%\n50%\ndone\n\nend\n"


def test_placeholders_give_back_the_values():
    masker = Masker({**SECRETS, "NAMED_LIKE_ANOTHER": "TOKEN"})
    text = f"Bearer {SECRETS['TOKEN']} {KEY} TOKEN"
    assert "k8Jq" not in masker.hide(text)
    assert masker.reveal(masker.hide(text)) == text
    assert "MIIE" not in masker.hide(KEY.strip())


@pytest.mark.parametrize("seed", range(8))
def test_a_secret_is_masked_as_shells_python_and_urls_escape_it(seed):
    choose = random.Random(seed)
    odd = choose.choices([*"'\"\\$`!&/+ %#*?;\té日😀", "\\\\", "''"], k=4)
    value = "pa" + "".join(f"{mark}Zq{number}" for number, mark in enumerate(odd))
    script = 'set -x; : "$S" "a $S" "${S@Q}" "$(printf %q "$S")"; '
    script += 'set +x; printf "%q\\n" "$S"; declare -p S; echo "${S@Q}"'
    said = [
        subprocess.run(
            ["bash", "-c", script], env={"S": value, "LC_ALL": locale}, stdout=-1, stderr=-2
        ).stdout
        for locale in ("C", "C.UTF-8")
    ]
    forms = [value, shlex.quote(value), repr(value), ascii(value), repr(value.encode())]
    forms += [json.dumps(value), json.dumps(json.dumps(value)), repr([repr(value)])]
    forms += [shlex.quote(shlex.quote(value)), repr(shlex.quote(value))]
    forms += [quote(value), quote(value, safe=""), quote_plus(value), quote(quote(value))]
    masked = Masker({"S": value}).mask(b"".join(said) + "\n".join(forms).encode())
    assert b"Zq" not in masked, masked.decode()


def test_short_lines_of_a_secret_are_masked_too():
    masker = Masker({"KEY": "first-line\nAg==\nq7\n}"})
    out = masker.mask(b"+ echo 'first-line\nAg==\nq7'\nq7\n}\nloss q7 3\n")
    assert out == b"+ echo '***\n***\n***'\n***\n}\nloss q7 3\n"
