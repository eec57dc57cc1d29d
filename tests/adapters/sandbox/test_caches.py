from rlmlog.adapters.sandbox.caches import redirected


def test_naming_hf_home_gives_cells_the_models_in_it(tmp_path):
    own = {"HOME": str(tmp_path), "HF_HOME": "/models"}
    assert redirected(own, tmp_path, ())["HF_HUB_CACHE"] == f"{tmp_path}/huggingface/hub"
    given = redirected(own, tmp_path, ["HF_HOME"])
    assert given["HF_HOME"] == "/models" and "HF_HUB_CACHE" not in given  # That one would come first.
