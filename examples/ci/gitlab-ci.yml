# Add this to .gitlab-ci.yml. It needs a runner with GPUs, trainmeter and curl, and two CI variables:
# TRAINMETER_STORE, and GITLAB_TOKEN, a project access token with the scope `api`.
speed:
  tags: [gpu]
  # The gate judges the newest run, so no two may run at once.
  resource_group: speed
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  script:
    - |
      run=ci-$CI_JOB_ID
      # A job that failed is judged too, if it was stored.
      trainmeter run --run-id "$run" --name speed --require-stored -- python3 train.py || trainmeter show "$run"
      # A merge request must not move the level of the default branch.
      if [ -n "$CI_MERGE_REQUEST_IID" ]; then trainmeter edit "$run" --exclude; fi
    - |
      verdict=0
      trainmeter gate speed --format junit >gate.xml || true
      trainmeter gate speed --format markdown >gate.md || verdict=$?
      cat gate.md
      if [ -n "$CI_MERGE_REQUEST_IID" ]; then
        # From standard input, so that other users of the runner do not see the token.
        echo "PRIVATE-TOKEN: $GITLAB_TOKEN" | curl --fail --silent --show-error --output /dev/null --header @- \
          --data-urlencode body@gate.md "$CI_API_V4_URL/projects/$CI_PROJECT_ID/merge_requests/$CI_MERGE_REQUEST_IID/notes" ||
          echo "the comment was refused; check GITLAB_TOKEN"
      fi
      exit "$verdict"
  artifacts:
    when: always
    reports:
      junit: gate.xml
