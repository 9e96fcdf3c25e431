import pytest

from tests import taught, tiny
from tunecli import terminal
from tunecli.commands.chat import open_chat
from tunecli.commands.predict import predict

command, sounds = taught.command, taught.sounds


def test_the_base_and_the_tuned_model_take_turns(command, sounds):
    (base,) = predict(sounds, "the 15 cat", base=True, max_new_tokens=6, quiet=True)
    typed = "/retry\nthe 15 cat\n/base\n/retry\n/tuned\n/clear\n/what\na 12 dog\n/exit\nunread\n"
    status, out, err = command("chat", sounds, "--temperature", 0, "--max-new-tokens", 6, stdin=typed)
    assert (status, out) == (0, f"red tree\n{terminal.printable(base['output'])}\ngreen\n")
    assert "no message to answer again" in err
    assert "cut off after 6 tokens" in err


def test_answers_stream_and_see_the_conversation(sounds, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    pieces = []
    with open_chat(sounds, base=True, temperature=0, max_new_tokens=12) as session:
        session.reply("the 15 cat", len)
        with pytest.raises(KeyboardInterrupt):
            session.reply("never mind", interrupt)
        session.reply("a 12 dog", pieces.append)
    data = tiny.write_rows(tmp_path / "chat.jsonl", [{"messages": session.turns[:3]}])
    (expected,) = predict(sounds, data=data, base=True, max_new_tokens=12, quiet=True)
    assert [turn["content"] for turn in session.turns[::2]] == ["the 15 cat", "a 12 dog"]
    assert "".join(pieces) == expected["output"] + "\n"
    assert len(pieces) > 3


def test_a_full_context_forgets_the_oldest_turns(command, tmp_path):
    model = tiny.make_model(tmp_path / "model", "gpt2", n_positions=64)
    typed = "the cat sees the dog\n" * 4 + "1" * 99 + "\n/base\nhow\n"
    status, _, err = command("chat", model, "--max-new-tokens", 4, stdin=typed)
    assert status == 0
    assert "oldest turns are forgotten" in err
    assert "message is too long" in err
    assert "no other to switch to" in err
