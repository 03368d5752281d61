"""Networks and their layers. Import TensorFlow through `segtrial.networks.runtime`, which tunes it first."""
