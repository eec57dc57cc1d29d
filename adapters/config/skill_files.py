"""The operator's skills: `NAME/SKILL.md` folders."""

from collections.abc import Sequence
from pathlib import Path

from rlmlog.adapters.config.text_files import read_text
from rlmlog.core.errors import BadSettings
from rlmlog.core.skills import MAX_BLOCK


def load_skills(paths: Sequence[str]) -> dict[str, str]:
    """Each skill's whole text by its folder's name. A path is such a folder, its SKILL.md, or a folder of them."""
    files: dict[str, Path] = {}
    for path in map(Path, paths):
        found = [path] if path.is_file() else _skill_files(path, "") or _skill_files(path, "*/")
        if not found:
            raise BadSettings(f"skills names {path}, which has no SKILL.md: give the folder that holds that file")
        for file in found:
            if files.setdefault(file.parent.name, file) != file:
                raise BadSettings(f"two skills are named {file.parent.name!r}: {files[file.parent.name]} and {file}")
    skills = {name: read_text(file, "the skill", MAX_BLOCK).strip() for name, file in files.items()}
    for name, text in skills.items():
        if not text:
            raise BadSettings(f"the skill {files[name]} is empty: write it, or take it out of skills")
        if any(other != files[name] for other in files[name].parent.iterdir()):
            skills[name] = f"{text}\n(The files of this skill are in {files[name].parent}.)"
    return skills


def _skill_files(folder: Path, below: str) -> list[Path]:
    return sorted(folder.glob(f"{below}[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]"))
