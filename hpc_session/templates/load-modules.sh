#: Some systems' profiles replace PATH.
type module &>/dev/null || { kept=$PATH; source /etc/profile &>/dev/null; PATH=$kept:$PATH; }
