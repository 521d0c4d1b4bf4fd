"""Records versions of a host's code that `fastdetr.patch` may replace whole, in fastdetr/integrations/known/.

Record a version only after reading it beside its adapter, and testing that the two agree.

    python tools/record_digests.py "detr/DETR matcher" models.matcher:HungarianMatcher --release "detr 29901c5"
    python tools/record_digests.py --package transformers

The first takes one class or function from whatever is importable. The second takes again, from the installed release
of a package, everything that is recorded from it, and names the functions that are new.
"""

import argparse
import json
import pkgutil

import fastdetr.integrations.patch  # noqa: F401  (importing the adapters fills KNOWN)
from fastdetr.integrations.machinery.fingerprint import Fingerprint
from fastdetr.integrations.machinery.known_code import FOLDER, KNOWN, KnownCode, installed_release


def record(known: KnownCode, source: str, release: str) -> None:
    """Stores the present code of `source` as that of `release`, in place of any earlier record of the two."""
    digests = sorted(Fingerprint.of(pkgutil.resolve_name(source), known.entries).digests)
    unreadable = [digest for digest in digests if digest.endswith(":unreadable")]
    if unreadable:
        raise SystemExit(f"{source} reaches code whose source cannot be read: {unreadable}")
    new = set(digests).difference(*[version["digests"] for version in known.versions])
    print(f"{known.name}: {source} of {release}", f"has new code: {sorted(new)}" if new else "is as known")

    own = [version for version in known.versions if version["source"] == source]
    for version in own:
        version["releases"] = [other for other in version["releases"] if other != release]
    same = next((version for version in own if version["digests"] == digests), None)
    if same is None:
        known.versions.append({"source": source, "releases": [release], "digests": digests})
    else:
        same["releases"] = sorted([*same["releases"], release])

    file, entry = known.name.split("/")
    path = FOLDER / f"{file}.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    stored[entry] = [version for version in known.versions if version["releases"]]
    entries = [
        f" {json.dumps(name)}: [\n" + ",\n".join(f"  {json.dumps(version)}" for version in versions) + "\n ]"
        for name, versions in sorted(stored.items())
    ]
    path.write_text("{\n" + ",\n".join(entries) + "\n}\n")


def record_package(package: str) -> None:
    """Records the installed release of everything that is known from the package."""
    for known in KNOWN.values():
        sources = [version["source"] for version in known.versions if version["source"].startswith(f"{package}.")]
        for source in dict.fromkeys(sources):
            try:
                record(known, source, release_of(source))
            except (ImportError, AttributeError):
                print(f"{known.name}: this release has no {source}")


def release_of(source: str) -> str:
    """The installed release of the package that a source is in."""
    release = installed_release(source.partition(".")[0])
    if release is None:
        raise SystemExit(f"pip did not install {source}, so name its repository and commit with --release")
    return release


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", nargs="?", choices=sorted(KNOWN), metavar="name", help="a KnownCode's name")
    parser.add_argument("sources", nargs="*", help="each as module:name")
    parser.add_argument("--release", help="by default the installed release of the source's package")
    parser.add_argument("--package")
    options = parser.parse_args()
    if options.package:
        record_package(options.package)
    for source in options.sources:
        record(KNOWN[options.name], source, options.release or release_of(source))


if __name__ == "__main__":
    main()
