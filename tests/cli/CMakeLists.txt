# The commands are tested through the real program, with pytest.
