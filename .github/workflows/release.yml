name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  test:
    uses: ./.github/workflows/test.yml
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Check that the tag is the version in settings.ini
        run: grep -qxF "version = ${GITHUB_REF_NAME#v}" settings.ini
      - name: Make the README's links work on PyPI
        run: |
          base="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          sed -i -E "s,\]\((docs/[^)]*\.png),]($base/raw/$GITHUB_REF_NAME/\1,g" README.md
          sed -i -E "s,\]\((docs/|nbs/|CONTRIBUTING),]($base/blob/$GITHUB_REF_NAME/\1,g" README.md
      - run: |
          pip install build twine
          python -m build
          twine check --strict dist/*
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
  publish:
    needs: [test, build]
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
