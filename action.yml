name: agentvm
description: Installs agentvm, so that each container that the job's later steps start gets a VM of its own.
inputs:
  version:
    description: The release to install, such as v0.1.0. By default, the tag that follows the @ in `uses`.
    default: ''
  package:
    description: A folder that `make dist` has filled, to install from in place of a release.
    default: ''
  backend:
    description: kvm, or emulator for a runner without KVM. The emulator is slow, and is not a security boundary.
    default: kvm
  default:
    description: Whether containers get a VM without asking for --runtime=agentvm. Either true or false.
    default: 'true'
  token:
    description: The token with which to download the release.
    default: ${{ github.token }}
runs:
  using: composite
  steps:
    - shell: bash
      env:
        REPOSITORY: ${{ github.action_repository }}
        VERSION: ${{ inputs.version || github.action_ref }}
        PACKAGE: ${{ inputs.package }}
        BACKEND: ${{ inputs.backend }}
        MAKE_DEFAULT: ${{ inputs.default }}
        GH_TOKEN: ${{ inputs.token }}
      run: '"$GITHUB_ACTION_PATH/packaging/action-step"'
