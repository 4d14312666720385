"""Many runs of one bundle: studies and scale searches."""
