import repro


def sample(model, x_T, steps, noise):
    return repro.sample(model, x_T, repro.timesteps(steps, "linear"), 0.5, noise)
