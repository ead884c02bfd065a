name: Something went wrong
description: A run failed, a plan was wrong, or a message did not help
body:
  - type: textarea
    id: what
    attributes:
      label: What did you run, and what happened?
      description: The command or cell, and the whole message. `docs/failures.md` lists known failures by symptom.
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The output of `fsdpqlora doctor`
      description: Run it on the same machine. It prints versions, limits and devices, and no token.
      render: text
    validations:
      required: true
  - type: textarea
    id: record
    attributes:
      label: The run's `run.json`, if there is one
      description: It has the options, the plan and the diagnosis. It also names your model and data files, so read it first.
      render: json
