# Copy this to .github/workflows/speed.yml. It needs a runner with GPUs, trainmeter, curl and Python.
name: speed
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
  pull-requests: write
jobs:
  gate:
    # The gate judges the newest run, so add a label that only one runner has.
    runs-on: [self-hosted]
    env:
      TRAINMETER_STORE: ${{ vars.TRAINMETER_STORE }}
      RUN: ci-${{ github.run_id }}-${{ github.run_attempt }}
      PULL_REQUEST: ${{ github.event.pull_request.number }}
    steps:
      - uses: actions/checkout@v4
      - name: Measure
        run: |
          # A job that failed is judged too, if it was stored.
          trainmeter run --run-id "$RUN" --name speed --require-stored -- python3 train.py || trainmeter show "$RUN"
          # A pull request must not move the level of main.
          if [ -n "$PULL_REQUEST" ]; then trainmeter edit "$RUN" --exclude; fi
      - name: Judge
        env:
          TOKEN: ${{ github.token }}
        run: |
          verdict=0
          trainmeter gate speed --format markdown >gate.md || verdict=$?
          cat gate.md >>"$GITHUB_STEP_SUMMARY"
          if [ -n "$PULL_REQUEST" ]; then
            python3 -c 'import json; print(json.dumps({"body": open("gate.md", encoding="utf-8").read()}))' >comment.json
            # From standard input, so that other users of the runner do not see the token.
            echo "Authorization: Bearer $TOKEN" | curl --fail --silent --show-error --output /dev/null --header @- \
              --data-binary @comment.json "$GITHUB_API_URL/repos/$GITHUB_REPOSITORY/issues/$PULL_REQUEST/comments" ||
              echo "::warning::the comment was refused, as it is for a fork; the job's summary has the verdict"
          fi
          exit "$verdict"
