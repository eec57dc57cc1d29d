import pytest

from rlmlog.core.masking import Secrets


@pytest.mark.parametrize("secret", ["sk-abc123", "p4$$w0rd&x", "AKIAQ7Q7Q7Q7", "three-word-phrase-731", "qZjxKvbWpf"])
def test_what_looks_like_a_key_is_masked_everywhere_however_it_is_escaped(secret):
    escaped = secret.replace(secret[2], f"\\u{ord(secret[2]):04x}")
    assert Secrets([secret]).masked(f"a{secret}b {escaped}") == "a[masked]b [masked]"


@pytest.mark.parametrize(
    "secret",
    [
        "admin123",
        "change-me",
        "Summer2024!",
        "ChangeMe",
        "12345678",
        "responsibilities",
        "your_api_key_here",
        "sk-no-key-required",
        "localhost:5432",
    ],
)
def test_what_people_write_by_chance_is_masked_only_in_output(secret):
    secrets = Secrets([secret])
    assert (secrets.masked(secret), secrets.masked_output(f"it is {secret}")) == (secret, "it is [masked]")


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        ("image=postgres:15 postgresql://app@db", "image=postgres:15 postgresql://app@db"),
        ("postgres://postgres:postgres@db", "postgres://postgres:[masked]@db"),
        ('{"password": "postgres", "user": "postgres"}', '{"password": "[masked]", "user": "postgres"}'),
        ("DB_PASS=pw1\nDB_PASS=pw12", "DB_PASS=[masked]\nDB_PASS=pw12"),
    ],
)
def test_one_word_is_masked_only_where_it_stands_as_a_password(output, shown):
    assert Secrets(["postgres", "pw1"]).masked_output(output) == shown
