import pytest

from rlmlog.adapters.config.kernel_environment import kernel_environment
from rlmlog.adapters.config.skill_files import load_skills
from rlmlog.adapters.config.sources import configure
from rlmlog.adapters.operations.run_setup import RunSetup
from rlmlog.adapters.providers.endpoints import endpoints_for
from rlmlog.core.errors import BadSettings, InvalidInput

FILE = 'model = "openai/m"\nmax_depth = 3\nskills = ["house"]\nappend_to_system_prompt = """caf\u00e9\ntwo"""\n'


def written(tmp_path, content):
    (path := tmp_path / "settings.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_flags_beat_the_file_which_beats_the_environment_which_beats_rlm_max_depth(tmp_path):
    def depth(stated, file, environ):
        return RunSetup(configure({"model": "openai/m", **stated}, file, environ), None).settings.max_depth

    file, environ = written(tmp_path, "max_depth = 3"), {"RLMLOG_MAX_DEPTH": "4", "RLM_MAX_DEPTH": "5"}
    assert depth({"max_depth": "0"}, file, environ) == 0
    assert depth({}, file, environ) == 3
    assert depth({}, None, environ) == 4
    assert depth({}, None, {"RLM_MAX_DEPTH": "5"}) == 5
    assert depth({}, None, {}) == 1


@pytest.mark.parametrize(
    "saved", [FILE.encode("utf-8-sig"), FILE.replace("\n", "\r\n"), FILE.replace("\n", "\r"), FILE.strip()]
)
def test_a_file_as_editors_save_it_reads_the_same(tmp_path, saved):
    assert configure({}, written(tmp_path, saved), {}).given == {
        "model": "openai/m",
        "max_depth": 3,
        "skills": [str(tmp_path / "house")],
        "append_to_system_prompt": "caf\u00e9\ntwo",
    }


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (FILE.encode("utf-16"), "UTF-8"),
        (FILE.encode("cp1252"), "UTF-8"),
        ("model = \u201copenai/m\u201d", "line 1"),
        ("max-depth = 2", "did you mean max_depth"),
        ("max_depth = -1", "max_depth = -1"),
        ("max_depth = true", "max_depth"),
        ("max_cost_usd = nan", "max_cost_usd = nan: .*finite"),
        ("skill_mode = false", "skill_mode"),
        ('api_key = "hunter2hunter2"', "RLMLOG_API_KEY"),
        ('[models."openai/m"]\nprice = 1', "price"),
        ("models = 5", "models is a list"),
        ("x = " + "[" * 5000, "not valid TOML"),
        ("#" * 2**21, "over the limit"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, saved, cause):
    with pytest.raises(InvalidInput, match=cause):
        configure({}, written(tmp_path, saved), {})


def test_a_misspelt_variable_is_refused():
    with pytest.raises(BadSettings, match="RLMLOG_MAX_COST_USD"):
        configure({}, None, {"RLMLOG_MAX_COST_US": "1"})


def test_a_key_goes_only_to_the_address_configured_with_it():
    models = {
        "openai/own": {"base_url": "http://localhost:1/v1"},
        "openai/keyed": {"base_url": "http://localhost:2/v1", "api_key_env": "SECOND"},
    }
    environ = {"RLMLOG_API_KEY": "general", "OPENAI_API_KEY": "vendor", "SECOND": "second"}
    config = configure({"base_url": "http://localhost:3/v1", "models": models}, None, environ)
    endpoints = endpoints_for([*models, "openai/other"], config, {})
    assert [endpoint.key for endpoint in endpoints.values()] == [None, "second", "general"]
    assert "localhost" not in repr(config.given)


def test_skills_are_found_by_folder_file_or_parent_and_an_empty_one_is_refused(tmp_path):
    for name, file in (("a", "SKILL.md"), ("b", "skill.md")):
        (tmp_path / name).mkdir()
        (tmp_path / name / file).write_text(f"do {name}\n")
    both = {"a": "do a", "b": "do b"}
    assert load_skills([str(tmp_path)]) == load_skills([str(tmp_path / "a/SKILL.md"), str(tmp_path / "b")]) == both
    (tmp_path / "a/SKILL.md").write_text("\n")
    with pytest.raises(BadSettings, match="empty"):
        load_skills([str(tmp_path)])


def test_naming_models_again_keeps_the_address_and_prices_of_those_that_stay(tmp_path):
    file = written(
        tmp_path,
        'model = "openai/own"\n[models."openai/own"]\nbase_url = "http://localhost:1/v1"\n'
        '[models."openai/kept"]\ninput_price = 2\n[models."openai/dropped"]\n',
    )
    config = configure({"models": "openai/kept, openai/new"}, file, {"OPENAI_API_KEY": "vendor"})
    assert config.given["models"] == {"openai/own": {}, "openai/kept": {"input_price": 2}, "openai/new": {}}
    assert endpoints_for(["openai/own"], config, {})["openai/own"].address == "http://localhost:1/v1"


def test_a_local_models_transcript_does_not_follow_another_model_to_its_vendor():
    noted = {"openai/local": "http://localhost:1/v1", "openai/gpt-5": "https://api.openai.com/v1"}
    config = configure({}, None, {"OPENAI_API_KEY": "vendor"})
    assert list(endpoints_for(["openai/gpt-5", "openai/new"], config, noted)) == ["openai/gpt-5", "openai/new"]
    with pytest.raises(BadSettings, match="was sent to http://localhost:1/v1"):
        endpoints_for(["openai/local"], config, noted)


def test_a_directory_that_looks_like_a_number_keeps_its_name():
    assert configure({"cwd": "2027_01"}, None, {}).given["cwd"].endswith("/2027_01")


def test_a_password_that_is_a_common_word_does_not_cost_kernels_their_path():
    kept = {"PATH": "/usr/lib/postgresql/bin", "HOME": "/home/postgres"}
    config = configure({}, None, {**kept, "DB_PASSWORD": "postgres", "DSN": "user:postgres@db"})
    assert kernel_environment(config, ["postgres"]) == kept


@pytest.mark.parametrize(
    ("given", "is_shown"), [("MY_KEY", True), ("sk-proj-hunter2", False), ("AKIA" + "Q7" * 8, False)]
)
def test_a_key_that_is_pasted_where_its_variable_belongs_is_not_echoed(given, is_shown):
    config = configure({"models": {"openai/m": {"api_key_env": given}}}, None, {})
    with pytest.raises(BadSettings, match="which is not set") as raised:
        endpoints_for(["openai/m"], config, {})
    assert (given in str(raised.value)) == is_shown
