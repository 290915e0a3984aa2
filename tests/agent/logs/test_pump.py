import itertools
import json
import os
import random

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
